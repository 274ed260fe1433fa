"""Chains the maps of KDA's segments. Both factors of S F are two bf16 terms.

F is stored as the operands that a merging warp loads: for each 16 x 8 block, both terms of a lane's B operand.
"""

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from cula._blocks.tables import MOST_STRIPS, STRIPS, transition_address
from cula._device.memory import load_vector, reload_if, store_vector
from cula._device.mma import Fragment, warp_mma
from cula._device.ptx import (
    WARP,
    Pair,
    divide_schedule,
    lane_index,
    minimum,
    pack_two_terms,
    plus,
    select,
    transpose_block,
)
from cula._kernels.prefill.context import Context
from cula._kernels.prefill.kda.stage import STAGE_TILE_BYTES
from cula._kernels.prefill.meetings import STATE_CREW
from cula._kernels.prefill.merge import Band

_BLOCK_BYTES = 16 * WARP
_TERM_BYTES = STRIPS * _BLOCK_BYTES
_STRIP_BYTES = 2 * _TERM_BYTES
_STEPS_AT_ONCE = 2
assert (MOST_STRIPS + 1) * _STRIP_BYTES <= STAGE_TILE_BYTES

Columns = list[list[Pair]]
"""A warp's columns of F: for each step of depth, two blocks."""


def _block_address(matrix: Int64, strip: Int32 | int, block: Int32 | int) -> Int64:
    return matrix + 16 * ((block * STRIPS + strip) * WARP + lane_index())


def write_transition(matrix: Int64, warp: Int32, rows: Fragment) -> None:
    for block in range(len(rows) // 4):
        leading, trailing = pack_two_terms(rows[4 * block : 4 * block + 4])
        store_vector(_block_address(matrix, warp, block), [transpose_block(pair) for pair in leading + trailing])


@cute.jit
def merge_band(context: Constexpr[Context], band: Constexpr[Band]) -> None:
    """The strips queue up in shared memory, with one place spare. Each turn takes the first through a segment."""
    last, queue = band.split.segments - 2, context.ring.borrowed_tiles
    offset = band.load(Int32(1), Int32(0))
    columns = [load_vector(Pair, address) for address in _column_addresses(band, Int32(1))]
    for strip in cutlass.range(band.strips, unroll=1):
        _share_terms(queue + strip * _STRIP_BYTES, band.warp, band.load(Int32(0), strip))
    first, spare = queue, queue + band.strips * _STRIP_BYTES
    for segment in cutlass.range(1, last + 1, unroll=1):
        for strip in cutlass.range(band.strips, unroll=1):
            is_last = strip == band.strips - 1
            ahead = minimum(segment + Int32(is_last), last)
            STATE_CREW.sync()
            state, offset = offset, band.load(ahead, select(is_last, 0, strip + 1))
            addresses = _column_addresses(band, ahead)
            state, columns = _multiply_add(first, columns, state, ahead != segment, addresses)
            _share_terms(spare, band.warp, state)
            band.store(segment, strip, state)
            first, spare = select(first == queue + band.strips * _STRIP_BYTES, queue, first + _STRIP_BYTES), first


def _share_terms(place: Int32, warp: Int32, state: Fragment) -> None:
    for index, term in enumerate(pack_two_terms(state)):
        store_vector(place + index * _TERM_BYTES + warp * _BLOCK_BYTES + 16 * lane_index(), term)


def _column_addresses(band: Band, segment: Int32) -> list[Int64]:
    first = _block_address(transition_address(band.scratch, band.slot(segment)), 0, 2 * band.warp)
    return [first + (block * STRIPS + step) * _BLOCK_BYTES for step in range(STRIPS) for block in (0, 1)]


def _multiply_add(
    place: Int32, columns: Columns, offset: Fragment, is_used_up: Boolean, next_addresses: list[Int64]
) -> tuple[Fragment, Columns]:
    """Each block of F that `is_used_up` is replaced by the next F's at once, so that loading overlaps multiplying."""
    state, kept, following = offset, [], _load_terms(place, 0)
    for first in range(0, STRIPS, _STEPS_AT_ONCE):
        terms, blocks = following, range(2 * first, 2 * (first + _STEPS_AT_ONCE))
        if first + _STEPS_AT_ONCE < STRIPS:
            following = _load_terms(place, first + _STEPS_AT_ONCE)
        products = _multiply(terms, [columns[block] for block in blocks])
        kept += [reload_if(is_used_up, next_addresses[block], 16, columns[block]) for block in blocks]
        for left, right in zip(products[::2], products[1::2], strict=True):
            # Tensor cores truncate as they add, which over many segments would shrink the state.
            state = plus(state, left + right)
        divide_schedule()  # Else every load and sum would come after the last product.
    return state, kept


def _load_terms(place: Int32, first_step: int) -> list[list[list[Pair]]]:
    steps = (place + step * _BLOCK_BYTES + 16 * lane_index() for step in range(first_step, first_step + _STEPS_AT_ONCE))
    return [[load_vector(Pair, address + term * _TERM_BYTES) for term in (0, 1)] for address in steps]


def _multiply(terms: list[list[list[Pair]]], blocks: Columns) -> list[Fragment]:
    """Three of the four products of terms: that of the two remainders is below the precision of either."""
    products = [[Float32(0)] * 4 for _ in blocks]
    # The blocks take turns: ptxas keeps this order, and a product that adds to the last waits four times as long.
    for left, right in ((0, 1), (1, 0), (0, 0)):
        for index, block in enumerate(blocks):
            products[index] = warp_mma(terms[index // 2][left], block[2 * right : 2 * right + 2], products[index])
    return products
