"""Refusals that every operator shares. Each message names the argument, what came and what is accepted."""

import functools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cula._plan.spec import ARCHITECTURES, HEAD_SIZE

MAX_TOKENS = 2**31 - 65
MAX_VALUE_HEADS = 65535
MAX_SEQUENCE_HEADS = 2**24 - 1

Dtypes = tuple[torch.dtype, ...]
BF16: Dtypes = (torch.bfloat16,)
FP32: Dtypes = (torch.float32,)
FLOATS: Dtypes = (torch.float32, torch.bfloat16)
INTEGERS: Dtypes = (torch.int32, torch.int64)
BOOL: Dtypes = (torch.bool,)


def check_tensor(name: str, x: Any, dtypes: Dtypes, device: torch.device) -> torch.Size:
    """Refuse anything but a tensor of one of `dtypes` on `device`, and return its shape."""
    if not isinstance(x, Tensor):
        _refuse_non_tensor(name, x)
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if x.is_nested else x.layout} one")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {x.dtype}")
    if x.device != device:
        raise ValueError(f"{name} must be on q's device, {device}, got {x.device}")
    return x.shape


def refuse_shape(name: str, x: Tensor, form: str, expected: Sequence[int | str] | None = None) -> NoReturn:
    sizes = "" if expected is None else f" = [{', '.join(map(str, expected))}]"
    raise ValueError(f"{name} must have shape {form}{sizes}, got {list(x.shape)}")


def check_qkv(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None) -> tuple[torch.Size, torch.device]:
    """Check the tensors that every operator takes, and return v's shape and their device."""
    if not isinstance(q, Tensor):
        _refuse_non_tensor("q", q)
    device = q.device
    q_shape = check_tensor("q", q, BF16, device)
    k_shape = check_tensor("k", k, BF16, device)
    v_shape = check_tensor("v", v, BF16, device)
    if len(q_shape) != 4:
        refuse_shape("q", q, "[B, T, H, 128]")
    if len(v_shape) != 4:
        refuse_shape("v", v, "[B, T, HV, 128]")
    batch, tokens, heads, key_size = q_shape
    v_batch, v_tokens, value_heads, value_size = v_shape
    if key_size != HEAD_SIZE or value_size != HEAD_SIZE:
        raise NotImplementedError(f"q and v must have head size {HEAD_SIZE}, got {key_size} and {value_size}")
    if k_shape != q_shape:
        refuse_shape("k", k, "[B, T, H, 128]", q_shape)
    if v_batch != batch or v_tokens != tokens:
        refuse_shape("v", v, "[B, T, HV, 128]", (batch, tokens, "HV", HEAD_SIZE))
    if heads == 0:
        refuse_shape("q", q, "[B, T, H, 128] with H >= 1")
    if value_heads == 0 or value_heads % heads != 0:
        refuse_shape("v", v, f"[B, T, HV, 128] with HV a positive multiple of q's {heads} heads")
    if out is not None and check_tensor("out", out, BF16, device) != v_shape:
        refuse_shape("out", out, "[B, T, HV, 128]", v_shape)
    return v_shape, device


def check_limits(v_shape: torch.Size, sequences: int) -> None:
    batch, tokens, value_heads, _ = v_shape
    if batch * tokens > MAX_TOKENS:
        raise ValueError(f"q must have at most {MAX_TOKENS} tokens (B * T), got {batch * tokens}")
    if value_heads > MAX_VALUE_HEADS:
        raise ValueError(f"v must have at most {MAX_VALUE_HEADS} heads, got {value_heads}")
    if sequences * value_heads > MAX_SEQUENCE_HEADS:
        raise ValueError(
            f"the sequences times v's heads (N * HV) must be at most {MAX_SEQUENCE_HEADS}, "
            f"got {sequences} * {value_heads}"
        )


@functools.cache
def check_device(device: torch.device) -> None:
    accepted = " or ".join(f"{major}.{minor}" for major, minor in ARCHITECTURES)
    requirement = f"q must be on an NVIDIA GPU of compute capability {accepted}, got {device}"
    if device.type != "cuda":
        raise NotImplementedError(f"{requirement}; cula.reference runs on any device")
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip or (major, minor) not in ARCHITECTURES:  # ROCm reports capabilities that look like NVIDIA's
        raise NotImplementedError(f"{requirement} ({torch.cuda.get_device_name(device)}, {major}.{minor})")


def refuse_gradients(names: Sequence[str], tensors: Sequence[Tensor | None]) -> None:
    """Refuse tensors that autograd would track, in reverse or in forward mode."""
    is_reverse, is_forward = torch.is_grad_enabled(), forward_ad._current_level >= 0
    if not (is_reverse or is_forward):
        return
    for name, x in zip(names, tensors, strict=True):
        if x is None:
            continue
        if is_reverse and x.requires_grad:
            raise NotImplementedError(
                f"{name} requires a gradient, but only direct calls of kda_prefill and chunk_kda have a backward: "
                "make this one under torch.no_grad() or torch.inference_mode(), or pass detached tensors"
            )
        if is_forward and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(
                f"{name} has a tangent, but the kernels have no forward-mode derivative: pass detached tensors"
            )


def finite_number(name: str, x: Any) -> float:
    if not isinstance(x, (float, Real)):
        raise TypeError(f"{name} must be a number or None, got {type(x).__name__}")
    number = float(x)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {x}")
    return number


def _refuse_non_tensor(name: str, x: object) -> NoReturn:
    raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
