"""An expert-parallel MoE layer for PyTorch, and what data parallelism and checkpoints need to train it."""

from tokenferry._extras import require_extra

with require_extra(__name__, "torch"):
    from tokenferry.torch._clipping import clip_grad_norm_
    from tokenferry.torch._ddp import data_parallel
    from tokenferry.torch._declaration import declare_experts
    from tokenferry.torch._experts import ExpertList, GroupedLinear, SwiGLUExperts
    from tokenferry.torch._fsdp import fully_shard
    from tokenferry.torch._moe import MoE
    from tokenferry.torch._ownership import ExpertOwnership, get_expert_parameters, get_ownership
    from tokenferry.torch._state_dict import register_optimizer

__all__ = [
    "ExpertList",
    "ExpertOwnership",
    "GroupedLinear",
    "MoE",
    "SwiGLUExperts",
    "clip_grad_norm_",
    "data_parallel",
    "declare_experts",
    "fully_shard",
    "get_expert_parameters",
    "get_ownership",
    "register_optimizer",
]
