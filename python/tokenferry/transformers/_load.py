"""Loads a model collectively: it succeeds on all ranks or raises on all ranks."""

import contextlib
import hashlib
import os
import threading
from typing import Any

import torch

from tokenferry import Exchange, Group
from tokenferry._group import check_group
from tokenferry._interop.payload import Quantize
from tokenferry.transformers._all_gather import AllGather
from tokenferry.transformers._layers import ExpertLayers
from tokenferry.transformers._model_loader import ModelLoader
from tokenferry.transformers._placement import Placement
from tokenferry.transformers._scheduler import LayerScheduler
from tokenferry.transformers._server import ExpertServer, attach_server
from tokenferry.transformers._trainable import attach_trainable_experts

_INFERENCE_MAX_TOKENS, _TRAINING_MAX_TOKENS = 1024, 8192
_SETTING_COUNT = 4  # the settings that `_check_ranks_match` compares
_QUANTIZE_MODES = (None, "int8", "fp8", "fp8_pow2")

# While it builds a model, transformers changes the process's default dtype. Ranks may be threads.
_build_lock = threading.Lock()


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    group: Group | None = None,
    *,
    placement: Any = None,
    device: Any = "cpu",
    max_tokens: int | None = None,
    trainable: bool = False,
    invariant: bool = False,
    mask_lost: bool = False,
    quantize: Quantize = None,
    auto_class: Any = None,
    **kwargs: Any,
) -> Any:
    """Loads a language or vision-language model with its experts sharded across the ranks. Collective.

    Each rank reads only its own experts and keeps a full copy of the dense layers. If loading fails on one
    rank, it fails on all. Unless `trainable` is set, no later call of the model is collective: each rank may
    call it at any time, or never, while its `ExpertServer` runs its experts for the other ranks.

    Args:
        name_or_path: A model id on the Hugging Face Hub, or a directory, with a safetensors
            checkpoint. MXFP4 and block-FP8 weights are dequantised while they are loaded.
        group: The expert-parallel ranks. Defaults to `Group.from_env()`.
        placement: The rank of each expert, as integers of shape `[experts]`, or `[layers, experts]` with a
            row for each layer that has experts. It must be equal on all ranks. Defaults to consecutive
            blocks.
        device: This rank's device. Only the CPU has been tested.
        max_tokens: The maximum number of tokens that a rank sends in one round. For inference it defaults to
            1024, and longer inputs take several rounds. With `trainable` it defaults to 8192, and limits a
            rank's batch.
        trainable: Make this rank's experts parameters of the model, declared with `declare_experts`. The
            forward and backward passes, `generate` and `save_pretrained` are then collective.
        invariant: As for `Exchange`: the sum over a token's experts has the same bits for any placement.
        mask_lost: As for `Exchange`: continue without the experts of a rank that has failed.
        quantize: As for `Exchange.dispatch`: send the tokens as `"int8"`, `"fp8"` or `"fp8_pow2"`.
        auto_class: The transformers class that selects the model. Defaults to `AutoModelForCausalLM`, or to
            `AutoModelForImageTextToText` for a vision-language model that has no causal class.
        **kwargs: Arguments of `AutoModelForCausalLM.from_pretrained`, such as `dtype` or `revision`.
            `device_map`, `quantization_config` and transformers' own parallel modes are not supported.

    Returns:
        The transformers model, with gradients disabled and an `ExpertServer` as `model.expert_server`. The
        experts are not among `model.parameters()`, and the model cannot be saved or copied. With `trainable`,
        it has gradients enabled, no server, and its `Exchange` as `model.expert_exchange`.

    Raises:
        ValueError: The model, the checkpoint, `placement` or an option is not supported, or the ranks differ
            in their model, `placement`, `quantize` or `trainable`.
        TypeError: `group` or `placement` has the wrong type, or the dtype is not bfloat16, float16 or
            float32.
        FileNotFoundError: The checkpoint has no safetensors files.
        PeerError: Loading failed on another rank.
    """
    group = Group.from_env() if group is None else check_group(group)
    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as temporaries:
        load_gather = temporaries.enter_context(contextlib.closing(AllGather(group, _SETTING_COUNT)))
        with load_gather.abort_on_error(), _build_lock:
            _check_options(trainable, mask_lost, quantize, kwargs)
            if trainable:
                kwargs["use_kernels"] = False
            loader = ModelLoader(os.fspath(name_or_path), auto_class, kwargs, temporaries)
            architecture = loader.architecture
            expert_placement = Placement(
                placement, len(architecture.layers), architecture.num_experts, group.size
            )
        _check_ranks_match(
            load_gather,
            model=(architecture.name, architecture.expert_shapes),
            placement=expert_placement.owners.tolist(),
            quantize=quantize,
            trainable=bool(trainable),
        )

        physical_owners = expert_placement.physical_owners
        if max_tokens is None:
            max_tokens = _TRAINING_MAX_TOKENS if trainable else _INFERENCE_MAX_TOKENS
        exchange = Exchange(
            group,
            len(physical_owners),
            architecture.hidden,
            architecture.topk,
            max_tokens,
            architecture.dtype,
            device,
            physical_owners,
            invariant,
            max_in_flight=1,
            mask_lost=mask_lost,
        )
        on_failure.enter_context(exchange)
        with load_gather.abort_on_error(), _build_lock:
            model = loader.load_dense_model()
            if trainable:
                attach_trainable_experts(model, loader, exchange, expert_placement, quantize)
            else:
                experts = loader.load_experts(expert_placement, group.rank, torch.device(exchange.device))
                layers = ExpertLayers(exchange, architecture, expert_placement, experts, quantize)
        load_gather([0] * _SETTING_COUNT)  # raises if any rank failed to load

        if not trainable:
            request_gather, count_gather = (
                on_failure.enter_context(contextlib.closing(AllGather(group, value_count, mask_lost)))
                for value_count in (2, expert_placement.owners.size)
            )
            scheduler = LayerScheduler(layers, request_gather, count_gather)
            on_failure.callback(scheduler.abort)
            server = ExpertServer(scheduler, exchange, expert_placement.owners.tolist())
            attach_server(server, model, architecture)
        model.to(exchange.device)
        on_failure.pop_all()
    return model


def _check_options(trainable: bool, mask_lost: bool, quantize: Quantize, options: dict[str, Any]) -> None:
    if quantize not in _QUANTIZE_MODES:
        raise ValueError(f"quantize is {quantize!r}, but must be one of {_QUANTIZE_MODES}")
    if trainable and mask_lost:
        raise ValueError("mask_lost requires trainable=False: a checkpoint would lack the masked experts")
    if trainable and options.get("use_kernels"):
        raise ValueError("use_kernels requires trainable=False: a kernel may bypass the exchange")


def _check_ranks_match(all_gather: AllGather, **settings: object) -> None:
    """Collective. Raises on all ranks unless all have the same `settings`."""
    digests = [hashlib.sha256(repr(value).encode()).digest()[:7] for value in settings.values()]
    gathered = all_gather([int.from_bytes(digest, "little") for digest in digests])
    for subject, column in zip(settings, gathered.T.tolist(), strict=True):
        if mismatched_ranks := [rank for rank, digest in enumerate(column) if digest != column[0]]:
            raise ValueError(
                f"rank {mismatched_ranks[0]} has a different {subject} than rank 0, "
                "but all must have the same"
            )
