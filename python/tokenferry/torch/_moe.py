"""`MoE`: an expert-parallel Mixture-of-Experts layer."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tokenferry._exchange import Exchange
from tokenferry._interop.arguments import check_integer
from tokenferry.torch._declaration import declare_experts
from tokenferry.torch._experts import ExpertList
from tokenferry.torch._ownership import find_expert_tensors
from tokenferry.torch._pipeline import Chunk, Pipeline

Router = Callable[[Tensor], tuple[Any, ...]]


class MoE(nn.Module):
    """An expert-parallel MoE layer: it routes, dispatches, runs this rank's experts, and combines.

    Creating it is local, and declares `experts` with `declare_experts`. The forward and backward passes are
    collective. In eager mode, an exception in `router` or in an expert aborts the pass, and the other ranks
    raise `PeerError`. A deep copy shares the exchange.

    Args:
        exchange: The exchange. Any number of layers may share one.
        router: Maps `[T, H]` tokens to `(topk_ids, topk_weights, ...)`: `[T, K]` int32 or int64, `[T, K]`
            floats, and any further values, such as the logits for an auxiliary loss.
        experts: The L experts in `exchange.local_experts`, in that order. Either one module that takes the
            `[N, H]` rows and the `[L]` row counts, such as `SwiGLUExperts`, or a list of L modules that each
            map `[n, H]` to `[n, H]`.
        shared_expert: A replicated module that maps all `[T, H]` tokens to `[T, H]`. It runs during the
            dispatch, and its output is added to the result.
        chunks: Split the tokens into this many chunks, and transfer some while the experts compute another.
            All ranks pass the same value. Under `torch.compile` the chunks do not overlap.
        allow_rounding: Accept input that the exchange's dtype cannot represent, without autocast.

    Raises:
        ValueError: `experts` is a list whose length is not L, or `chunks` is less than 1.
    """

    exchange: Exchange
    """The exchange that dispatches and combines the tokens. Assigning it declares the experts again."""
    router: Router
    """The router. If it is a module, it is a submodule of the layer."""
    experts: nn.Module
    """This rank's experts."""
    shared_expert: nn.Module | None
    """The shared expert, if there is one."""

    def __init__(
        self,
        exchange: Exchange,
        router: Router,
        experts: nn.Module | Iterable[nn.Module],
        *,
        shared_expert: nn.Module | None = None,
        chunks: int = 1,
        allow_rounding: bool = False,
    ) -> None:
        super().__init__()
        self._chunk_count, self._allow_rounding = check_integer("chunks", chunks), allow_rounding
        if chunks < 1:
            raise ValueError(f"chunks is {chunks}, but must be at least 1")
        if isinstance(experts, nn.ModuleList) or not isinstance(experts, nn.Module):
            experts = ExpertList(experts)
        self.exchange, self.router, self.experts = exchange, router, experts
        self.shared_expert = shared_expert
        find_expert_tensors(self)  # records the tensors that the experts share with the rest of the layer

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("exchange", "experts") and "experts" in self._modules:
            declare_experts(self.experts, self.exchange)

    def forward(self, x: Tensor, return_router_outputs: bool = False) -> Any:
        """Applies the layer. Collective.

        Args:
            x: `[..., H]` floats, with at most `chunks * exchange.max_tokens` tokens. It is sent in the
                exchange's dtype.
            return_router_outputs: Also return the tuple that `router` returned.

        Returns:
            The weighted sum of each token's expert outputs, plus the shared expert's, with the shape and
            dtype of `x`. With `return_router_outputs`, a pair of that and the router's tuple.

        Raises:
            TypeError: The exchange would round `x`, and neither autocast nor `allow_rounding` is on.
            PeerError: Another rank failed the pass.
        """
        dtype = getattr(torch, self.exchange.dtype)
        has_overlap = self._chunk_count > 1 or self.shared_expert is not None
        is_async = has_overlap and not torch.compiler.is_compiling()
        with Pipeline(self.exchange, self._chunk_count, is_async) as pipeline:
            self._check_dtype(x, dtype)
            tokens = x.reshape(-1, x.shape[-1])
            router_outputs = self.router(tokens)
            outputs, shared = pipeline.run_chunks(
                self._split_tokens(tokens.to(dtype), *router_outputs[:2]),
                lambda rows, counts: self.experts(rows.to(x.dtype), counts).to(dtype),
                lambda: None if self.shared_expert is None else self.shared_expert(tokens),
            )
        out = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        out = (out if shared is None else out + shared).to(x.dtype)
        out = torch.ops.aten._unsafe_view(out, x.shape)  # modifying a view in place would drop FSDP's hooks
        return (out, router_outputs) if return_router_outputs else out

    def _check_dtype(self, x: Tensor, dtype: torch.dtype) -> None:
        is_exact = x.dtype == dtype or x.dtype.itemsize < dtype.itemsize
        if not (is_exact or self._allow_rounding or torch.is_autocast_enabled(x.device.type)):
            raise TypeError(
                f"x is {x.dtype}, but the exchange would round it to {dtype}: create the exchange with the "
                "model's dtype, use autocast, or pass allow_rounding=True to MoE"
            )

    def _split_tokens(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> list[Chunk]:
        count = self._chunk_count
        if count == 1:
            return [(tokens, ids, weights)]
        sizes = [(len(tokens) + index) // count for index in range(count)]
        weight_chunks = [weights] * count if weights is None else torch.split(weights, sizes)
        return list(zip(torch.split(tokens, sizes), torch.split(ids, sizes), weight_chunks, strict=True))
