"""Everything about a KDA chunk that does not depend on the state.

After the Gram matrix a preparer's warps part: two invert, and two write the scores and then see to the ring.
"""

import functools
import operator
import struct
from collections.abc import Callable

import cutlass
from cutlass import BFloat16, Boolean, Constexpr, Float32, Int32, const_expr, cute, range_constexpr

from cula._blocks.gate import ChannelGate, activate_beta, load_gate, log_decay, resting_input
from cula._blocks.inverse import invert, keep_lower
from cula._blocks.norm import own_row, split_norm_factor, sum_squares
from cula._device.barriers import NamedBarrier, sync_warp
from cula._device.memory import load, load_vector, store, store_vector, widen_floats
from cula._device.mma import Fragment
from cula._device.ptx import (
    exp2,
    fmin,
    lane_index,
    pack,
    pack_two_terms,
    select,
)
from cula._device.tiles import store_fragment
from cula._device.vectors import load_column_scales, scale_columns, store_column_scale
from cula._kernels.prefill.blank import blank_rows
from cula._kernels.prefill.context import Context
from cula._kernels.prefill.kda.channels import OCTET, load_floats, own_channel
from cula._kernels.prefill.kda.gram import Decays, write_tiles_and_gram
from cula._kernels.prefill.kda.stage import (
    ANCHOR,
    DEEPEST_CHUNK,
    DEEPEST_TOKEN,
    EXCHANGE_COLUMN,
    INVERSE_COLUMN,
    SCORES_COLUMN,
    STATE_SHIFT,
    KdaStage,
    spare_tile,
)
from cula._kernels.prefill.meetings import inverting_warps, whole_preparer
from cula._kernels.prefill.ring import Chunk
from cula._plan.arguments import Recurrence
from cula._plan.spec import CHUNK, Gate, PrefillSpec


def load_channel_gate(kind: Gate, recurrence: Recurrence, head: Int32) -> ChannelGate:
    return load_gate(kind, recurrence, head, own_channel())


def store_betas(recurrence: Recurrence, stage: KdaStage, words: list[Int32]) -> None:
    store(stage.betas + 4 * lane_index(), activate_beta(widen_floats(words)[0], recurrence))


@cute.jit
def prepare(
    context: Constexpr[Context], stage: KdaStage, chunk: Chunk, gate: ChannelGate, preparer: Int32, warp: Int32
) -> None:
    gram = form_gram(context, stage, chunk, gate, preparer, warp, weigh_rows=True)
    if warp < 2:
        # T = (I + L)^-1 diag(beta rest shift)
        scales = load_column_scales(stage.solution_scales, CHUNK)
        write_inverse(stage, scale_columns(invert_chunk(stage, gram, preparer, warp), scales), warp)
    elif const_expr(not context.prescan):
        first_row = 16 * (warp - 2)
        store_fragment(stage.solution, first_row, SCORES_COLUMN, pack(keep_lower(gram, first_row)))


@cute.jit
def form_gram(
    context: Constexpr[Context],
    stage: KdaStage,
    chunk: Chunk,
    gate: ChannelGate,
    preparer: Int32,
    warp: Int32,
    weigh_rows: Constexpr[bool],
) -> Fragment:
    """Writes all of the stage but the solution, and returns the warp's 16 rows of the Gram matrix.

    Unweighed, they are times rest / shift. Weighed, k's rows are L = diag(beta rest^2) gram, and q's the scores.
    """
    spec, recurrence = context.rule.spec, context.recurrence
    warpgroup = whole_preparer(preparer)
    if chunk.live_rows < CHUNK:
        # Each warp blanks what it reads before the warpgroup next meets.
        _blank_gates(spec, stage, chunk.live_rows)
        blank_rows(stage, chunk.live_rows, warp)
        sync_warp()

    # Each lane looks after one channel and one row: the first two warps have k's rows, the others q's.
    row, has_keys = 16 * warp + own_row(), warp < 2
    gates = [log_decay(spec.gate, gate, g) for g in load_floats(stage.g(spec.gate_bytes), spec.gate_bytes)]
    power, rest = split_norm_factor(sum_squares(stage.k, 16 * warp), recurrence.normalize)
    decays = Decays(context, stage, warpgroup, [exp2(value) for value in gates])
    depth = _fold(operator.add, gates)

    # Not the running product: one ulp of bias in each token's decay would add up in the state.
    store_column_scale(stage.decay, own_channel(), exp2(depth))
    store(stage.row_powers + 2 * row, BFloat16(power))
    unshift = select(has_keys, 1.0, recurrence.scale) * (1 / (ANCHOR * STATE_SHIFT))
    store_column_scale(stage.row_scales, row, rest * unshift)
    beta = load(Float32, stage.betas + 4 * (row & (CHUNK - 1)))

    steep = _meet(warpgroup, spec, depth, gates)

    weight = select(has_keys, beta * rest, unshift * ANCHOR)
    if has_keys:
        store_column_scale(stage.solution_scales, row, weight * STATE_SHIFT)
    # Parked, because the tiles need every register.
    both_rows = stage.gram_scales + 8 * (OCTET * warp + (lane_index() >> 2))
    store(both_rows + 4 * (lane_index() & 1), rest * (weight if const_expr(weigh_rows) else 1 / STATE_SHIFT))
    gram = write_tiles_and_gram(decays, steep, spare_tile(context.ring, preparer))
    factors = load_vector(Float32, both_rows, 2)
    return [value * factors[index // 2 % 2] for index, value in enumerate(gram)]


@cute.jit
def _blank_gates(spec: Constexpr[PrefillSpec], stage: KdaStage, live_rows: Int32) -> None:
    units = spec.gate_bytes // 2
    for row in cutlass.range(live_rows + (lane_index() >> 2), CHUNK, OCTET, unroll=1):
        for unit in range_constexpr(units):
            address = stage.g(spec.gate_bytes).unit(row, (own_channel() >> 3) * units + unit)
            store_vector(address, [_resting_word(spec)] * 4)


def _resting_word(spec: PrefillSpec) -> Int32:
    leading = struct.pack("<f", resting_input(spec.gate))[-spec.gate_bytes :]
    return Int32(struct.unpack("<i", leading * (4 // spec.gate_bytes))[0])


def _meet(warpgroup: NamedBarrier, spec: PrefillSpec, depth: Float32, gates: list[Float32]) -> Boolean | bool:
    """Synchronises the warpgroup, and returns whether any channel is too steep for one anchor."""
    if spec.steep:
        return warpgroup.sync_any((depth < DEEPEST_CHUNK) | (_fold(fmin, gates) < DEEPEST_TOKEN))
    warpgroup.sync()
    return False


def _fold(combine: Callable[[Float32, Float32], Float32], values: list[Float32]) -> Float32:
    """In four independent chains."""
    return functools.reduce(combine, [functools.reduce(combine, values[start::4]) for start in range(4)])


def invert_chunk(stage: KdaStage, lower: Fragment, preparer: Int32, warp: Int32) -> Fragment:
    both_warps = inverting_warps(preparer)
    return invert(lower, warp == 1, stage.solution.block(0, EXCHANGE_COLUMN), both_warps)


def write_inverse(stage: KdaStage, inverse: Fragment, warp: Int32) -> None:
    # One bf16 term would lose repeated keys.
    leading, trailing = pack_two_terms(inverse)
    store_fragment(stage.solution, 16 * warp, INVERSE_COLUMN, leading + trailing)
