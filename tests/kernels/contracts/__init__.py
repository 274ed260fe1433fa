"""Checks a compiled kernel's pipeline without a GPU, by running the integer part of its PTX for one CTA.

`ptx` parses a kernel, `warps` runs each warp and yields its synchronising events, and `barriers` holds those to the
rules of the hardware. Nothing here knows a kernel's roles, stages or counts.
"""

from tests.kernels.contracts.barriers import ContractError, check_events
from tests.kernels.contracts.ptx import parse_kernel
from tests.kernels.contracts.warps import Cta

__all__ = ["ContractError", "check_pipeline"]


def check_pipeline(inspection, launch, host_arguments, guess=False, memory=()):
    """Raises ContractError if CTA 0 breaks a rule, given the host function's scalar arguments. Returns its barriers.

    Floats are unknown, and a condition that depends on them is taken to be `guess`. `memory` maps global addresses
    to numbers. All others hold 0, as do the parameters that the host function works out.
    """
    cta = Cta(parse_kernel(inspection.ptx, launch.entry), launch, host_arguments, guess, memory)
    return check_events(cta.start_warps(), inspection.registers(launch))
