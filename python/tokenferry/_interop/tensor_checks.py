"""Rejects the tensors and modes of torch with which a native call would silently give a wrong result."""

import sys
from typing import Any


def unwrap_tensor(name: str, tensor: Any) -> Any:
    """Returns a dense tensor with the values of `tensor`, or raises an error that names the remedy."""
    torch = sys.modules["torch"]
    check_no_tangent(name, tensor)
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._C._functorch.is_legacy_batchedtensor(
        tensor
    ):
        raise TypeError(
            f"{name} comes from a transform such as torch.func.grad, vmap or is_grads_batched, which "
            "is not supported: use backward() or torch.autograd.grad, with one gradient at a time"
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if hasattr(tensor, "trigger_wait"):  # an AsyncCollectiveTensor
            return tensor.trigger_wait()
        remedy = f"pass {name}.to_local()" if hasattr(tensor, "to_local") else "pass a plain tensor"
        raise TypeError(f"{name} is a {type(tensor).__name__}, whose memory cannot be accessed: {remedy}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested, but must be dense")
    if tensor.numel() and not tensor.is_meta and not tensor.untyped_storage().nbytes():
        raise ValueError(f"the storage of {name} has been freed")
    return tensor


def check_no_tangent(name: str, tensor: Any) -> None:
    forward_ad = sys.modules["torch"].autograd.forward_ad
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(
            f"{name} has a forward-mode tangent, which would be lost: only reverse mode is supported"
        )


def check_not_traced() -> None:
    """A tracer would record the results of a native call as constants."""
    if (torch := sys.modules.get("torch")) is None:
        return
    native = torch._C
    if native._is_tracing() or native._get_dispatch_mode(native._TorchDispatchModeKey.PROXY):
        raise RuntimeError("make_fx and the TorchScript tracer cannot record this call: use torch.compile")
