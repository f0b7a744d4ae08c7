"""`ExpertShard`: a value of a state dict that knows which experts it holds."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

IDS_ATTRIBUTE = "expert_ids"
"""The attribute that a shard keeps in a file of `torch.save`, from which it loads as a plain tensor."""

_COPY_METHODS = "detach clone contiguous to cpu cuda pin_memory float half bfloat16 new_empty"
_COPY_FUNCTIONS = {getattr(Tensor, name) for name in _COPY_METHODS.split()} | {
    torch.clone,
    torch.detach,
    torch.empty_like,
    torch.zeros_like,
}


@dataclasses.dataclass(frozen=True)
class ShardLabel:
    """How a tensor relates to the experts."""

    name: str
    """The name of its parameter in the declared module."""
    expert_ids: tuple[int, ...]
    num_experts: int
    is_stacked: bool
    is_in_list: bool
    """Whether `name` starts with the id of its only expert."""


class ExpertShard(Tensor):
    """A local tensor that `torch.distributed.checkpoint` stores as one chunk per expert.

    Copies and casts keep the label, so that offloading and staging do. All other operations return plain
    tensors. It implements torch's `CheckpointableTensor`, which unlike a `DTensor` needs no process group and
    allows any placement.
    """

    label: ShardLabel
    unread_experts: frozenset[int] = frozenset()
    """The experts that a checkpoint load requested and did not find."""

    @staticmethod
    def create(tensor: Tensor, label: ShardLabel) -> "ExpertShard":
        """Returns an alias of `tensor` with `label`."""
        shard = tensor.as_subclass(ExpertShard)
        shard.label = label
        return shard

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        source = args[0] if args else None
        if func is dist.broadcast and isinstance(source, cls):
            raise RuntimeError(
                f"{source.label.name} holds only experts {list(source.label.expert_ids)}, and must not be "
                "broadcast: full_state_dict=True does not gather experts. Use torch.distributed.checkpoint"
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if func in _COPY_FUNCTIONS and isinstance(source, cls) and result is not source:
                return cls.create(result, source.label)
            # `FileSystemWriter` stages an asynchronous save by copying into plain tensors.
            is_copy = func is Tensor.copy_ and type(result) is Tensor and not result.requires_grad
            if is_copy and isinstance(args[-1], cls) and result.shape == args[-1].shape:
                result.__class__, result.label = cls, args[-1].label
        return result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        tensor = self.as_subclass(Tensor)
        setattr(tensor, IDS_ATTRIBUTE, self.label.expert_ids)
        return tensor.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    @property
    def global_shape(self) -> tuple[int, ...]:
        return (self.label.num_experts, *self.shape[1:]) if self.label.is_stacked else tuple(self.shape)

    @property
    def global_offsets(self) -> tuple[tuple[int, ...], ...]:
        return self._make_offsets(self.label.expert_ids)

    @property
    def local_offsets(self) -> tuple[tuple[int, ...], ...]:
        return self._make_offsets(range(len(self.label.expert_ids)))

    @property
    def local_sizes(self) -> tuple[tuple[int, ...], ...]:
        return ((1, *self.shape[1:]),) * len(self) if self.label.is_stacked else (tuple(self.shape),)

    def _make_offsets(self, indices: Sequence[int]) -> tuple[tuple[int, ...], ...]:
        if not self.label.is_stacked:
            return ((0,) * self.ndim,)
        return tuple((index, *(0,) * (self.ndim - 1)) for index in indices)

    def _check_layout(self) -> None:
        label = self.label
        # Without it, torch would take the ranks' shards for replicas, and save only one of them.
        if not hasattr(sys.modules["torch.distributed.checkpoint"], "CheckpointableTensor"):
            raise RuntimeError(
                f"torch {torch.__version__} has no CheckpointableTensor, so it cannot checkpoint the experts "
                f"of {label.name}: upgrade to torch 2.16, or save one file for each rank"
            )
        if not (label.is_stacked or label.is_in_list or len(label.expert_ids) == label.num_experts):
            raise ValueError(
                f"{label.name} of shape {list(self.shape)} cannot be divided among experts "
                f"{list(label.expert_ids)}: give it a leading dimension of {len(label.expert_ids)}, "
                "use an ExpertList, or save one file for each rank"
            )

    def __create_write_items__(self, key: str, _: Any) -> Any:
        from torch.distributed.checkpoint import planner_helpers  # deferred: a slow import

        self._check_layout()
        if self.label.is_in_list and f".{self.label.name}." not in f".{key}.":
            raise ValueError(
                f"the key {key!r} does not identify expert {self.label.expert_ids[0]}: get the optimizer's "
                "state from torch.distributed.checkpoint.state_dict.get_state_dict"
            )
        tensor = self.as_subclass(Tensor)
        for name in ("global_shape", "global_offsets", "local_offsets", "local_sizes"):
            setattr(tensor, name, getattr(self, name))
        return planner_helpers._create_write_items(key, tensor)

    def __create_chunk_list__(self) -> Any:
        self._check_layout()
        from torch.distributed.checkpoint import protocol

        if self.label.is_stacked and self.numel():
            self.unread_experts = frozenset(self.label.expert_ids)
        return protocol._get_checkpointable_tensor_chunks(self)  # type: ignore[arg-type]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        tensor = self.as_subclass(Tensor)
        if not self.label.is_stacked:
            return tensor
        self.unread_experts -= {index.offset[0]}
        return tensor.narrow(0, self.label.expert_ids.index(index.offset[0]), 1)


def get_expert_ids(value: Any) -> tuple[int, ...] | None:
    """Returns the experts that a value of a state dict holds, or None if it does not record them."""
    return value.label.expert_ids if isinstance(value, ExpertShard) else getattr(value, IDS_ATTRIBUTE, None)
