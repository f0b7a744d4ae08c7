"""Keeps the copies of each expert equal, in a process group that is larger than the exchange."""

import collections
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tokenferry._group import Group
from tokenferry.torch._ownership import ExpertTensor, find_declarations


class Replicas:
    """The ranks of a process group that hold the same experts as this rank. All calls are collective."""

    def __init__(self, model: nn.Module, process_group: Any, skipped: tuple[str, ...]) -> None:
        """It ignores the declared modules whose names start with one of `skipped`."""
        ownerships = {
            prefix: ownership
            for prefix, _, ownership in find_declarations(model)
            if not prefix.startswith(skipped)
        }
        local = {prefix: (o.group.rank, o.group.size, o.placement) for prefix, o in ownerships.items()}
        ranks = dist.get_process_group_ranks(process_group)
        gathered: list[Any] = [None] * len(ranks)
        dist.all_gather_object(gathered, local, process_group)

        self._process_groups: dict[Group, Any] = {}  # None if no other rank holds this rank's experts
        self._is_broadcast = False
        for prefix in sorted(set().union(*gathered)):
            _check_layouts(prefix[:-1] or "the model", [peer.get(prefix) for peer in gathered])
            group = ownerships[prefix].group
            replicas = [r for r, peer in zip(ranks, gathered, strict=True) if peer[prefix][0] == group.rank]
            if len(replicas) == 1:
                self._process_groups[group] = None
            elif group not in self._process_groups:
                self._process_groups[group] = dist.new_group(
                    replicas, backend=dist.get_backend(process_group), use_local_synchronization=True
                )
        self.has_copies = any(self._process_groups.values())

    def _group_tensors(self, entries: list[ExpertTensor]) -> dict[Any, list[Tensor]]:
        tensors = collections.defaultdict(list)
        for tensor, entry in {entry.tensor: entry for entry in entries}.items():
            if entry.ownership.group not in self._process_groups:
                raise RuntimeError(f"{entry.name} has moved to another group: wrap the model again")
            if (process_group := self._process_groups[entry.ownership.group]) is not None:
                tensors[process_group].append(tensor)
        return tensors

    def broadcast_once(self, entries: list[ExpertTensor]) -> None:
        """Gives all copies the values of the first, in the first call in which none is on the meta device."""
        groups = self._group_tensors(entries)
        if not self._is_broadcast and not any(entry.tensor.is_meta for entry in entries):
            self._is_broadcast = True
            for process_group, tensors in groups.items():
                for tensor in tensors:
                    dist.broadcast(tensor.detach(), group=process_group, group_src=0)

    @torch.no_grad()
    def average_gradients(self, entries: list[ExpertTensor]) -> None:
        trainable = [entry for entry in entries if entry.tensor.requires_grad]
        for process_group, parameters in self._group_tensors(trainable).items():
            # A copy of an expert that received no rows may have no gradient.
            use_counts = torch.tensor(
                [int(p.grad is not None) for p in parameters], device=parameters[0].device
            )
            dist.all_reduce(use_counts, group=process_group)
            requests: list[Any] = []
            for parameter, use_count in zip(parameters, use_counts.tolist(), strict=True):
                if use_count:
                    if parameter.grad is None:
                        parameter.grad = torch.zeros_like(parameter)
                    parameter.grad /= process_group.size()
                    requests.append(dist.all_reduce(parameter.grad, group=process_group, async_op=True))
            for request in requests:
                request.wait()


def _check_layouts(name: str, layouts: list[Any]) -> None:
    """`layouts` has each rank's (rank in its exchange, size of its exchange, placement), or None."""
    if len({layout and layout[1:] for layout in layouts}) > 1:
        raise ValueError(f"the ranks declare different placements for the experts of {name}")
    size, copy_counts = layouts[0][1], collections.Counter(layout[0] for layout in layouts)
    if len(copy_counts) != size or len(set(copy_counts.values())) > 1:
        raise ValueError(
            f"the experts of {name} are sharded over {size} ranks, but the {len(layouts)} ranks of the "
            "process group do not hold a whole number of copies of them"
        )
