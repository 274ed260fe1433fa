"""The arithmetic of a Lightning chunk. With λ the head's decay and n the chunk's tokens:

    O = scale (diag(λ^(i + 1)) Q Sᵀ + (Q Kᵀ ∘ λ^(i - j)) V)      over j <= i
    S ← λ^n S + (diag(λ^(n - 1 - j)) V)ᵀ K

No factor exceeds 1, so q and k are used as they are loaded.
"""

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute

from cula._blocks.gate import fixed_log_decay
from cula._blocks.inverse import keep_lower
from cula._blocks.planner import Costs
from cula._device.barriers import fence_async_proxy
from cula._device.memory import load, load_float, store
from cula._device.mma import Fragment, Operand
from cula._device.ptx import (
    Pair,
    exp2,
    fma,
    fragment_offsets,
    lane_index,
    maximum,
    minimum,
    pack,
    scale_all,
    select,
    unpack,
)
from cula._device.tiles import Tile, load_transposed_fragment, store_fragment, store_transposed_fragment
from cula._device.vectors import load_column_scales, scale_columns, store_column_scale
from cula._kernels.prefill.blank import blank_rows
from cula._kernels.prefill.context import Context, Rule
from cula._kernels.prefill.meetings import whole_preparer
from cula._kernels.prefill.merge import Band
from cula._kernels.prefill.ring import (
    COMMON_NOTES_BYTES,
    COMMON_TILE_BYTES,
    SLAB_BYTES,
    Chunk,
    RingLayout,
    Stage,
    first_that_fits,
    place,
)
from cula._kernels.prefill.roles import scan_offset
from cula._plan.arguments import Recurrence
from cula._plan.spec import CHUNK, HEAD_SIZE, LightningSpec

COSTS = Costs(alone=910, crowded=1200, prescan=900, merge_step=300, split_setup=16000)  # measured on an H200

_REGISTERS = 88  # of a preparing thread
_MERGED_AT_ONCE = 8  # segments, whose loads then share one trip to memory

_NOTES, _NOTES_BYTES = place(COMMON_NOTES_BYTES, query_scales=4 * CHUNK, value_scales=4 * CHUNK, decay=4)


class LightningStage(Stage):
    @property
    def scores(self) -> Tile:
        return Tile(self.tiles + COMMON_TILE_BYTES, SLAB_BYTES)

    @property
    def query_scales(self) -> Int32:
        return self.notes + _NOTES["query_scales"]

    @property
    def value_scales(self) -> Int32:
        return self.notes + _NOTES["value_scales"]

    @property
    def decay(self) -> Int32:
        return self.notes + _NOTES["decay"]


def lightning_rule(spec: LightningSpec) -> Rule:
    layouts = (RingLayout(LightningStage, COMMON_TILE_BYTES + SLAB_BYTES, _NOTES_BYTES, stages) for stages in (7, 2))
    return Rule(
        spec=spec,
        layout=first_that_fits(spec.arch, layouts),
        costs=COSTS,
        gate_dtype=None,
        state_shift=1.0,
        preparer_registers=_REGISTERS,
        load_head=_load_head,
        prepare=_prepare,
        advance=_advance,
        sweeps=((scan_offset(_extend_offset, 1.0),),),  # F is a power of λ.
        prescan_preparer_registers=_REGISTERS,
        merge_band=_merge_band,
    )


def _load_head(recurrence: Recurrence, head: Int32) -> Float32:
    return fixed_log_decay(load_float(recurrence.rates, head))


@cute.jit
def _prepare(
    context: Constexpr[Context], stage: LightningStage, chunk: Chunk, log_decay: Float32, preparer: Int32, warp: Int32
) -> None:
    """Two warps write the scores, which leaves the others to walk and to move."""
    if chunk.live_rows < CHUNK:
        blank_rows(stage, chunk.live_rows, warp)
        fence_async_proxy()
    whole_preparer(preparer).sync()
    # Without tokens, not even a decay of NaN may show.
    log_decay = select(chunk.live_rows > 0, log_decay, 0.0)
    if warp == 0:
        _write_scales(stage, chunk.live_rows, log_decay, context.recurrence.scale)
    if const_expr(not context.prescan):
        # Only the first 32 rows are q's. The others are whatever follows, and go unused.
        products = context.mma.finish(context.mma.start(stage.q, Operand(stage.k, CHUNK), HEAD_SIZE))
        if warp < 2:
            _write_scores(stage, warp, products, log_decay, context.recurrence.scale)


def _power(log_decay: Float32, tokens: Int32) -> Float32:
    return exp2(log_decay * Float32(tokens))


def _write_scales(stage: LightningStage, rows: Int32, log_decay: Float32, scale: Float32) -> None:
    token = lane_index()
    store_column_scale(stage.query_scales, token, scale * _power(log_decay, token + 1))
    store_column_scale(stage.value_scales, token, _power(log_decay, maximum(rows - 1 - token, 0)))
    store(stage.decay, _power(log_decay, rows))


def _write_scores(stage: LightningStage, warp: Int32, products: Fragment, log_decay: Float32, scale: Float32) -> None:
    distance = 16 * warp + (lane_index() >> 2) - 2 * (lane_index() & 3)
    scores = [
        product * (scale * _power(log_decay, distance + row - column))
        for product, (row, column) in zip(products, fragment_offsets(CHUNK), strict=True)
    ]
    store_fragment(stage.scores, 16 * warp, 0, pack(keep_lower(scores, 16 * warp)))


def _advance(context: Context, stage: LightningStage, warp: Int32, state: Fragment) -> Fragment:
    """Every matrix here is transposed: its rows are value channels and its columns are tokens."""
    mma = context.mma
    state = mma.finish(state)  # Nothing is pending, but ptxas cannot tell, and would wait in a worse place.
    recalled = mma.start(pack(state), Operand(stage.q, CHUNK), HEAD_SIZE)
    values = load_transposed_fragment(stage.v, CHUNK, 16 * warp)
    writes, state = _decay(stage, values, state)
    query_scales = load_column_scales(stage.query_scales, CHUNK)
    output = scale_columns(mma.finish(recalled), query_scales)
    output = mma.start(values, Operand(stage.scores, CHUNK), CHUNK, add_to=output)
    state = _start_update(context, stage, writes, state)
    store_transposed_fragment(stage.v, 16 * warp, pack(mma.finish(output, later=1)))
    return mma.finish(state)


def _decay(stage: LightningStage, values: list[Pair], state: Fragment) -> tuple[list[Pair], Fragment]:
    """Both to the chunk's end."""
    decay = load(Float32, stage.decay)
    writes = pack(scale_columns(unpack(values), load_column_scales(stage.value_scales, CHUNK)))
    return writes, scale_all(state, decay)


def _start_update(context: Context, stage: LightningStage, writes: list[Pair], state: Fragment) -> Fragment:
    return context.mma.start(writes, Operand(stage.k, HEAD_SIZE, transposed=True), CHUNK, add_to=state)


def _extend_offset(context: Context, stage: LightningStage, warp: Int32, state: Fragment) -> Fragment:
    values = load_transposed_fragment(stage.v, CHUNK, 16 * warp)
    return context.mma.finish(_start_update(context, stage, *_decay(stage, values, context.mma.finish(state))))


@cute.jit
def _merge_band(context: Constexpr[Context], band: Constexpr[Band]) -> None:
    decay = _power(_load_head(context.recurrence, band.head), band.split.chunks * CHUNK)
    last = band.split.segments - 2
    for strip in cutlass.range(band.strips, unroll=1):
        state = band.load(Int32(0), strip)
        for first in cutlass.range(1, last + 1, _MERGED_AT_ONCE, unroll=1):
            offsets = [band.load(minimum(first + step, last), strip) for step in range(_MERGED_AT_ONCE)]
            for step in cutlass.range_constexpr(_MERGED_AT_ONCE):
                state = [fma(value, decay, offset) for value, offset in zip(state, offsets[step], strict=True)]
                if first + step <= last:
                    band.store(first + step, strip, state)
