"""`save_pretrained` of a trainable model. No rank receives another's experts."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch.distributed.tensor import DTensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from tokenferry import Group
from tokenferry.torch import get_ownership
from tokenferry.transformers._architecture import Architecture
from tokenferry.transformers._expert_writer import ExpertWriter

_STAGING_DIRECTORY = ".incomplete"
_WEIGHTS_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")
_UNSUPPORTED_OPTIONS = ("push_to_hub", "variant", "distributed_checkpoint")


def save_pretrained(
    model: Any,
    architecture: Architecture,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    **options: Any,
) -> None:
    """Collective. The main process saves the dense weights with transformers, and every rank its experts.

    An earlier checkpoint in `save_directory` stays intact until all the files have been written.
    """
    save_with_transformers = type(model).save_pretrained
    if model._hf_peft_config_loaded:  # transformers saves only the adapter, which is replicated
        save_with_transformers(model, save_directory, is_main_process, state_dict, **options)
        return
    group: Group = model.expert_exchange.group
    is_main = model.should_save_on_this_rank(is_main_process)
    with group._abort_on_error():
        if unsupported := [option for option in _UNSUPPORTED_OPTIONS if options.get(option)]:
            raise ValueError(f"{unsupported[0]} is not supported for a model with sharded experts")
        state = dict(model.state_dict() if state_dict is None else state_dict)
        is_original_format = options.get("save_original_format", True)
        writers = [
            _make_writer(model, architecture, layer, state, is_original_format)
            for layer in architecture.layers
        ]
        for key, tensor in state.items():
            if isinstance(tensor, DTensor):
                full_tensor = tensor.full_tensor()
                state[key] = full_tensor.cpu() if is_main else None
    main_ranks = [rank for rank, (flag,) in enumerate(group.all_gather(int(is_main))) if flag]
    if not main_ranks:  # the ranks that hold another copy of the experts write them
        return

    staging = Path(save_directory) / _STAGING_DIRECTORY
    files = {staging / f"experts-{index}.safetensors": writer for index, writer in enumerate(writers)}
    with group._abort_on_error():
        if group.rank == main_ranks[0]:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            model._weight_conversions = architecture.meta_model._weight_conversions
            save_with_transformers(model, staging, state_dict=state, **options)
            for path, writer in files.items():
                writer.create_file(path)
    group.barrier()
    _write_experts(group, list(files.items()))
    with group._abort_on_error():
        if group.rank == main_ranks[0]:
            _publish_files(staging)
    group.barrier()


def _make_writer(
    model: Any, architecture: Architecture, layer: str, state: dict[str, Any], is_original_format: bool
) -> ExpertWriter:
    """Moves the experts of `layer` from `state` to a writer."""
    if (ownership := get_ownership(model.get_submodule(layer))) is None or hasattr(model, "peft_config"):
        raise ValueError("the model has an adapter: save its PeftModel, or call merge_and_unload first")
    tensors = {}
    for name, shape in architecture.expert_shapes.items():
        if name.startswith(f"{layer}."):
            expected_shape = (len(ownership.local_experts), *shape)
            if name not in state or state[name].shape != expected_shape:
                raise ValueError(f"state_dict must have this rank's {name}, with shape {expected_shape}")
            tensors[name] = state.pop(name).detach().as_subclass(torch.Tensor)
    return ExpertWriter(architecture, tensors, ownership.local_experts, is_original_format)


def _write_experts(group: Group, files: list[tuple[Path, ExpertWriter]]) -> None:
    """A file has one writer at a time, because NFS may lose concurrent writes to one page."""
    step_count = max(len(files), group.size)
    for step in range(step_count):
        with group._abort_on_error():
            if (index := (step + group.rank) % step_count) < len(files):
                path, writer = files[index]
                if not path.exists():
                    raise FileNotFoundError(
                        f"rank {group.rank} cannot see {path}: all ranks must pass the same save_directory, "
                        "on a shared file system"
                    )
                writer.write_experts(path)
        group.barrier()


def _publish_files(staging: Path) -> None:
    """Moves the files to the parent of `staging`. The index, which makes them loadable, is last."""
    directory = staging.parent
    (directory / SAFE_WEIGHTS_INDEX_NAME).unlink(missing_ok=True)
    for path in directory.iterdir():
        if _WEIGHTS_FILE.fullmatch(path.name):
            path.unlink()
    shards = sorted(staging.glob("*.safetensors"))
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, path in enumerate(shards, 1):
        name = SAFE_WEIGHTS_NAME.replace(".", f"-{number:05d}-of-{len(shards):05d}.")
        with safe_open(path, "pt") as file:
            weight_map |= dict.fromkeys(file.keys(), name)
        total_size += path.stat().st_size
        path.replace(directory / name)
    index = staging / SAFE_WEIGHTS_INDEX_NAME
    index.write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=2))
    for path in sorted(staging.iterdir(), key=lambda path: path == index):
        path.replace(directory / path.name)
    staging.rmdir()
