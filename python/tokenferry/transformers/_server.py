"""Connects a transformers model to the scheduler that runs its experts."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers.integrations.moe import ExpertsInterface

from tokenferry import Exchange
from tokenferry.transformers._architecture import Architecture
from tokenferry.transformers._remote_experts import (
    check_adapter_targets,
    raise_cannot_save,
    remove_expert_parameters,
)
from tokenferry.transformers._scheduler import LayerScheduler

_IMPLEMENTATION = "tokenferry"


class ExpertServer:
    """Runs this rank's experts for all ranks, until every rank has closed its server.

    `from_pretrained` creates it as `model.expert_server`. It closes on `close`, at the end of a `with` block,
    when the model is garbage-collected, and when the program exits; in the last case it serves until 60 s
    pass without a request. After an exception that leaves the `with` block or is uncaught, it stops
    immediately, and the other ranks' calls raise `PeerError`.

    Attributes:
        exchange: The `Exchange` that all layers share. Use it only to read attributes and statistics: the
            server makes all collective calls on it.
        group: The `Group` of the expert-parallel ranks.
        placement: `[layers][experts]` nested lists of int. The rank of each expert, for each layer that has
            experts.
    """

    def __init__(self, scheduler: LayerScheduler, exchange: Exchange, placement: list[list[int]]) -> None:
        self._scheduler = scheduler
        self.exchange = exchange
        self.group = exchange.group
        self.placement = placement
        weakref.finalize(self, scheduler.request_close).atexit = False

    def rows_per_expert(self) -> torch.Tensor:
        """Returns the number of rows that all ranks have sent to each expert so far.

        It is not collective: any rank may call it at any time, and the other ranks' servers answer.

        Returns:
            A `[layers, experts]` int64 tensor on the CPU, which `balanced_placement` accepts.

        Raises:
            RuntimeError: This server is closed.
            PeerError: Another rank has failed.
        """
        return self._scheduler.gather_rows_per_expert()

    @property
    def incomplete_token_count(self) -> int:
        """With `mask_lost=True`: how often a layer's output for a token of this rank has lacked an expert.

        It counts each token once per layer. If a call of the model increases it, that call's result is
        approximate.
        """
        return self._scheduler.layers.incomplete_token_count

    def close(self) -> None:
        """Serves the other ranks until all have closed their servers, then frees the experts.

        It blocks until then, but the ranks need not call it at the same time. Call it before closing the
        group. Later calls of the model raise `RuntimeError`.
        """
        self._scheduler.wait_until_closed()

    def __enter__(self) -> ExpertServer:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._scheduler.abort()

    def __reduce__(self) -> NoReturn:
        raise_cannot_save()


def attach_server(server: ExpertServer, model: Any, architecture: Architecture) -> None:
    """Replaces the expert weights of `model` with calls to `server`."""
    model.expert_server = server
    remove_expert_parameters(model, architecture.layers)
    for layer_index, name in enumerate(architecture.layers):
        module = model.get_submodule(name)
        module.expert_server, module.expert_layer = server, layer_index
    model.set_experts_implementation(_IMPLEMENTATION)
    model.requires_grad_(False)
    model.generation_config.disable_compile = True  # a scheduler step cannot be traced into a graph
    check_adapters = functools.partial(check_adapter_targets, model, architecture.expert_shapes)
    for module in {model, model.base_model}:
        module.forward = _wrap_forward(module.forward, server._scheduler, check_adapters)


def _wrap_forward(forward: Any, scheduler: LayerScheduler, check_adapters: Callable[[], None]) -> Any:
    @functools.wraps(forward)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        check_adapters()
        with scheduler.pause_service_thread():
            return forward(*args, **kwargs)

    return wrapped


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_experts(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    if not hasattr(module, "expert_server"):
        raise ValueError(
            f"experts_implementation is {_IMPLEMENTATION!r}, which only a model from "
            "tokenferry.transformers.from_pretrained can use"
        )
    scheduler: LayerScheduler = module.expert_server._scheduler
    return scheduler.run_layer(module.expert_layer, hidden_states, top_k_index, top_k_weights)


ExpertsInterface.register(_IMPLEMENTATION, _run_experts)
