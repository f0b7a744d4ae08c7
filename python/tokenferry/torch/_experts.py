"""Expert modules. Each takes unpadded rows that are grouped by expert, and the row count of each expert."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class GroupedLinear(nn.Module):
    """One linear layer without bias for each local expert.

    It uses torch's grouped GEMM if the input and output rows are multiples of 16 bytes (under
    `torch.compile`, only for bfloat16). Otherwise it loops over the experts.

    Args:
        experts: L, the number of experts on this rank.
        in_features: The size of an input row.
        out_features: The size of an output row.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    weight: nn.Parameter
    """`[L, out_features, in_features]`, with the distribution of `nn.Linear`.

    An expert's initial matrix depends on torch's seed and on its global id. `MoE` and `declare_experts`
    supply the ids, and change the weight only if it still has its initial value.
    """

    def __init__(
        self, experts: int, in_features: int, out_features: int, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(
            torch.empty(experts, out_features, in_features, device=device, dtype=dtype)
        )
        self._expert_ids: Sequence[int] | None = None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialises the weight, with one draw from torch's CPU generator whatever L is. Local."""
        self._seed = int(torch.randint(2**62, (), device="cpu"))
        self._initial_options = self.weight.device, self.weight.dtype
        if not self.weight.is_meta:
            for index, expert in enumerate(self._expert_ids or range(len(self.weight))):
                self.weight[index] = self._make_matrix(expert)

    def _make_matrix(self, expert: int) -> Tensor:
        device, dtype = self._initial_options
        generator = torch.Generator(device).manual_seed(self._seed + expert)
        bound = self.weight.shape[2] ** -0.5
        matrix = torch.empty(self.weight.shape[1:], device=device, dtype=dtype)
        return matrix.uniform_(-bound, bound, generator=generator).to(self.weight)

    @torch.no_grad()
    def _assign_ids(self, expert_ids: Sequence[int]) -> None:
        is_first, self._expert_ids = self._expert_ids is None, expert_ids
        if not is_first or self.weight.is_meta or self._initial_options[0].type == "meta":
            return
        # Compares values, because a write through `.data` does not change the version counter.
        if all(torch.equal(matrix, self._make_matrix(index)) for index, matrix in enumerate(self.weight)):
            for index, expert in enumerate(expert_ids):
                if index != expert:
                    self.weight[index] = self._make_matrix(expert)

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Multiplies each row by the matrix of its expert. Local.

        Args:
            rows: `[N, in_features]`, grouped by expert and without padding, such as `Batch.rows`.
            counts: `[L]` integers that sum to N, the row count of each expert, such as
                `Batch.tokens_per_expert`.

        Returns:
            `[N, out_features]`, of the parameters' dtype, or under autocast of the autocast dtype.
        """
        return apply_grouped_linear(rows, self.weight, counts)


def apply_grouped_linear(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """Like `GroupedLinear.forward`, for any `[L, out_features, in_features]` weight."""
    if torch.is_autocast_enabled(rows.device.type):
        weight = weight.to(torch.get_autocast_dtype(rows.device.type))
    rows = rows.to(weight.dtype).contiguous()
    if len(weight) == 0:  # a rank without experts receives no rows
        return rows @ weight.sum(0).T
    if _supports_grouped_gemm(weight):
        y = nn.functional.grouped_mm(rows, weight.mT, offs=counts.cumsum(0, dtype=torch.int32))
        return _ContiguousGradient.apply(y)  # type: ignore[no-any-return]
    return torch.cat(
        [
            expert_rows @ matrix.T
            for expert_rows, matrix in zip(torch.split(rows, counts.tolist()), weight, strict=True)
        ]
    )


class _ContiguousGradient(torch.autograd.Function):
    """Makes the gradient contiguous. The backward pass of torch's grouped GEMM fails on a broadcast one."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        return y.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (
            gradient
            if gradient.stride() == (gradient.shape[1], 1)
            else gradient.clone(memory_format=torch.contiguous_format)
        )


def _supports_grouped_gemm(weight: Tensor) -> bool:
    """torch's grouped GEMM needs rows that are multiples of 16 bytes, and compiles only for bfloat16."""
    is_aligned = all(size * weight.itemsize % 16 == 0 for size in weight.shape[1:])
    return is_aligned and (weight.dtype == torch.bfloat16 or not torch.compiler.is_compiling())


class SwiGLUExperts(nn.Module):
    """One SwiGLU feed-forward network, `down(silu(gate(x)) * up(x))`, for each local expert.

    Args:
        experts: L, the number of experts on this rank.
        hidden: H, the size of an input or output row.
        inner: The intermediate size.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    gate_up: GroupedLinear
    """The gate and up projections, from H to `2 * inner`. The gate is the first half of the output."""
    down: GroupedLinear
    """The down projection, from `inner` to H."""

    def __init__(self, experts: int, hidden: int, inner: int, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.gate_up = GroupedLinear(experts, hidden, 2 * inner, device, dtype)
        self.down = GroupedLinear(experts, inner, hidden, device, dtype)

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Applies to each row the network of its expert. Local.

        Args:
            rows: `[N, H]`, grouped by expert and without padding, such as `Batch.rows`.
            counts: `[L]` integers that sum to N, the row count of each expert, such as
                `Batch.tokens_per_expert`.

        Returns:
            `[N, H]`, of the parameters' dtype, or under autocast of the autocast dtype.
        """
        gate, up = self.gate_up(rows, counts).chunk(2, dim=1)
        y: Tensor = self.down(nn.functional.silu(gate) * up, counts)
        return y


class ExpertList(nn.ModuleList):
    """One module for each local expert, each of which maps `[n, H]` to `[n, H]`.

    Indices are local. Once the list is declared, names and `state_dict` keys have the experts' global ids.

    Args:
        modules: The L modules, in ascending order of their experts' ids.
    """

    def _assign_ids(self, expert_ids: Sequence[int]) -> None:
        if len(self) != len(expert_ids):
            raise ValueError(f"there are {len(self)} experts, but this rank owns {len(expert_ids)}")
        self._modules = {str(expert): module for expert, module in zip(expert_ids, self, strict=True)}

    def _get_abs_string_index(self, idx: int) -> str:
        return list(self._modules)[idx]

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Applies to each row the module of its expert. Local.

        Modules without rows run too, so that their parameters get zero gradients.

        Args:
            rows: `[N, H]`, grouped by expert and without padding.
            counts: `[L]` integers that sum to N, the row count of each expert.

        Returns:
            `[N, H]`.
        """
        if len(self) == 0:
            return rows
        return torch.cat(
            [
                expert(expert_rows)
                for expert, expert_rows in zip(self, torch.split(rows, counts.tolist()), strict=True)
            ]
        )
