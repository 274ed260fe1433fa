"""The chunk kernel's named barriers, numbered in one place so that none is shared. Number 0 is the whole CTA's."""

from cutlass import Int32

from cula._blocks.state_io import STATE_WARPS
from cula._device.barriers import NamedBarrier
from cula._device.ptx import WARP, WARPGROUP
from cula._kernels.prefill.ring import PREPARERS


def whole_preparer(preparer: Int32) -> NamedBarrier:
    return NamedBarrier(1 + preparer, WARPGROUP)


def inverting_warps(preparer: Int32) -> NamedBarrier:
    return NamedBarrier(1 + PREPARERS + preparer, 2 * WARP)


# Holds the state's warps behind the one that waits for the merge, and behind the first chunk's record.
FIRST_DESCRIBED = NamedBarrier(1 + 2 * PREPARERS, (1 + STATE_WARPS) * WARP)

STATE_CREW = NamedBarrier(2 + 2 * PREPARERS, STATE_WARPS * WARP)
