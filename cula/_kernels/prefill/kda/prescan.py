"""The scans for a KDA segment's B and F. Side by side they leave a thread few registers, so products go in pieces."""

import functools

from cutlass import Float32, Int32

from cula._blocks.state_io import identity_times
from cula._blocks.tables import transition_address
from cula._device.mma import Backend, Fragment, Operand
from cula._device.ptx import divide_schedule, fma, pack, pin, reciprocal, scale_all
from cula._device.vectors import load_column_scales, scale_columns
from cula._kernels.prefill.context import Context, Scan
from cula._kernels.prefill.kda.advance import find_residuals, load_values, start_solving, start_update
from cula._kernels.prefill.kda.merge import write_transition
from cula._kernels.prefill.kda.stage import STATE_SHIFT, KdaStage
from cula._kernels.prefill.roles import scan_offset
from cula._plan.spec import CHUNK, HEAD_SIZE

_GOLDEN_RATIO_BITS = 0x61C88647  # a multiplicative hash
_READ_COLUMNS = 64


def _extend_offset(context: Context, stage: KdaStage, warp: Int32, state: Fragment) -> Fragment:
    mma = context.mma
    state = mma.finish(state)  # Nothing is pending, but ptxas cannot tell, and would wait in a worse place.
    recalled = _read(mma, stage, state)
    solved = _start_correcting(mma, stage, load_values(stage, warp), recalled)
    state = scale_columns(state, load_column_scales(stage.decay, HEAD_SIZE))
    return mma.finish(start_update(mma, stage, pack(mma.finish(solved)), state))


def _start_transition(context: Context, warp: Int32) -> Fragment:
    """F is the state after the segment, from the identity and with v = 0."""
    return identity_times(_transition_shift(context.ring.read_share().rank), warp)


def _transition_shift(slot: Int32) -> Float32:
    """It differs among segments. Otherwise all would round F's diagonal alike, and their errors would add up."""
    scattered = ((slot * _GOLDEN_RATIO_BITS) >> 22) & 1023
    return STATE_SHIFT * (1 + Float32(scattered) * (1 / 1024))


def _extend_transition(alone: bool, context: Context, stage: KdaStage, warp: Int32, state: Fragment) -> Fragment:
    """Tensor cores truncate what they add to a much larger number, such as F's diagonal, so this adds outside them."""
    mma, width = context.mma, 64 if alone else 16
    writes = pack(mma.finish(_start_correcting(mma, stage, [0.0] * (CHUNK // 2), _read(mma, stage, state))))
    updated: Fragment = []
    for column in range(0, HEAD_SIZE, width):
        if alone and column:
            updated = pin(updated)
            divide_schedule()  # Else ptxas would start every product before it adds any, and spill.
        update = mma.start(writes, Operand(stage.final_k, width, column, transposed=True), CHUNK)
        decays = load_column_scales(stage.decay + 4 * column, width)
        terms = zip(_columns(state, column, width), decays, mma.finish(update), strict=True)
        updated += [fma(*three) for three in terms]
    return updated


def _store_transition(context: Context, warp: Int32, state: Fragment) -> None:
    slot = context.ring.read_share().rank
    unshifted = scale_all(state, reciprocal(_transition_shift(slot)))
    write_transition(transition_address(context.scratch, slot), warp, unshifted)


def _read(mma: Backend, stage: KdaStage, state: Fragment) -> Fragment:
    recalled = None
    for column in range(0, HEAD_SIZE, _READ_COLUMNS):
        piece = pack(_columns(state, column, _READ_COLUMNS))
        recalled = mma.finish(mma.start(piece, Operand(stage.k, CHUNK, column), _READ_COLUMNS, add_to=recalled))
    assert recalled
    return recalled


def _columns(state: Fragment, first: int, count: int) -> Fragment:
    return state[first // 2 : (first + count) // 2]


def _start_correcting(mma: Backend, stage: KdaStage, values: Fragment, recalled: Fragment) -> Fragment:
    return start_solving(mma, stage, find_residuals(values, recalled, load_column_scales(stage.row_scales, CHUNK)))


def list_sweeps(side_by_side: bool) -> tuple[tuple[Scan, ...], ...]:
    offset = scan_offset(_extend_offset, STATE_SHIFT)
    transition = Scan(_start_transition, functools.partial(_extend_transition, not side_by_side), _store_transition)
    return ((offset, transition),) if side_by_side else ((offset,), (transition,))
