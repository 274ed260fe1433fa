"""A back end for the registry of flash-linear-attention (FLA)."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cula._api.decode import decode
from cula._api.decode_checks import check_decode
from cula._api.fla_arguments import translate_chunk_kda, translate_fused_recurrent_kda_fwd
from cula._api.prefill import check_prefill
from cula._api.sharding import check_sharded
from cula._api.shards import read_cp_context
from cula._api.shortcuts import find_shortcut
from cula.kda import chunk_kda

__all__ = ["enable"]

_PRIORITY = 2  # Lower goes first, and FlashKDA has 3.
_CHUNK_KDA_SIGNATURE = inspect.signature(chunk_kda)


def enable() -> None:
    """Serve FLA's `chunk_kda` and `fused_recurrent_kda` with these kernels, also in models that have imported them.

    A call that they do not support runs on FLA as before, and the logger `fla.backends` gives the first such reason
    at level INFO. `FLA_CULA=0` in the environment declines every call.

    Raises:
        ImportError: FLA is missing or too old to have the registry.
        RuntimeError: FLA's dispatch is switched off.
    """
    try:
        from fla import backends
        from fla.ops import kda
        from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd
    except ImportError as error:
        raise ImportError(f"enable() needs flash-linear-attention 0.6.2 or later: {error}") from error

    # FLA reads its switch once, on import, and then drops registrations silently.
    if backends._DISPATCH_DISABLED:
        raise RuntimeError("FLA's dispatch is switched off: unset FLA_DISABLE_BACKEND_DISPATCH before importing FLA")

    backend = type("CulaBackend", (backends.BaseBackend,), {"backend_type": "cula"})
    for entry_point, implementation, check in (
        (kda.chunk_kda, chunk_kda, _check_chunk_kda),
        (fused_recurrent_kda_fwd, _serve_recurrent, _check_recurrent),
    ):
        verifier = functools.partial(_verify, check)
        register = backends.register(
            entry_point, backend=backend, verifier=verifier, env_var="FLA_CULA", priority=_PRIORITY
        )
        register(implementation)


def _verify(check: Callable[..., None], /, *args: Any, **kwargs: Any) -> tuple[bool, str | None]:
    """Decline the calls that `check` refuses, with the refusal as the reason."""
    try:
        check(*args, **kwargs)
    except (TypeError, ValueError, NotImplementedError) as refusal:
        return False, str(refusal)
    return True, None


def _check_chunk_kda(*args: Any, **kwargs: Any) -> None:
    bound = _CHUNK_KDA_SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = bound.arguments
    cp_context, keywords = arguments.pop("cp_context"), arguments.pop("kwargs")
    if cp_context is not None:
        arguments["cu_seqlens"] = read_cp_context(cp_context).cu_seqlens
        check_sharded(*translate_chunk_kda(**arguments, **keywords))
    elif find_shortcut(*(call := translate_chunk_kda(**arguments, **keywords))) is None:
        with torch.no_grad():
            check_prefill(*call)


def _check_recurrent(*args: Any, **kwargs: Any) -> None:
    call = translate_fused_recurrent_kda_fwd(*args, **kwargs)
    if find_shortcut(*call) is None:
        check_decode(*call)


def _serve_recurrent(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    tensors, settings = translate_fused_recurrent_kda_fwd(*args, **kwargs)
    out, final_state = decode(tensors, settings)
    return out, tensors.state if settings.update_state else final_state
