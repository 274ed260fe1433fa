"""Chains the maps of KDA's segments. Both factors of S F are two bf16 terms.

F is stored as the operands that a merging warp loads: for each 16 x 8 block, both terms of a lane's B operand.
"""

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from cula._blocks.tables import STRIPS, transition_address
from cula._device.memory import load_vector, shared_start, store_vector
from cula._device.mma import Fragment, warp_mma
from cula._device.ptx import (
    WARP,
    Pair,
    lane_index,
    opaque_thread_index,
    pack_two_terms,
    plus,
    select,
    transpose_block,
    warp_index,
)
from cula._kernels.prefill.meetings import merging_turn
from cula._kernels.prefill.merge import STRIP_THREADS, Strip, own_block
from cula._plan.arguments import Recurrence

_BLOCK_BYTES = 16 * WARP
_CREWS = 2
_TERM_BYTES = 16 * STRIP_THREADS


def _block_address(matrix: Int64, strip: Int32 | int, block: Int32 | int) -> Int64:
    return matrix + 16 * ((block * STRIPS + strip) * WARP + lane_index())


def write_transition(matrix: Int64, warp: Int32, rows: Fragment) -> None:
    for block in range(len(rows) // 4):
        leading, trailing = pack_two_terms(rows[4 * block : 4 * block + 4])
        store_vector(_block_address(matrix, warp, block), [transpose_block(pair) for pair in leading + trailing])


@cute.jit
def merge_strip(strip: Constexpr[Strip], recurrence: Recurrence) -> None:
    """Loading a map takes longer than applying it, so two crews of warps take the segments in turn."""
    crew, last = warp_index() >> 3, strip.split.segments - 2
    following = crew ^ 1
    if crew == 0:
        _pass_on(strip.load(Int32(0)), following)
    for segment in cutlass.range(select(crew == 0, _CREWS, crew), last + 1, _CREWS, unroll=1):
        offset, transition = _load_map(strip, segment)
        merging_turn(crew).sync()
        state = _multiply_add(_terms_for(crew), transition, offset)
        if segment < last:
            _pass_on(state, following)
        strip.store(segment, state)
    cute.arch.sync_threads()


def _terms_for(crew: Int32) -> Int32:
    return shared_start(alignment=1024) + crew * 2 * _TERM_BYTES


def _pass_on(state: Fragment, crew: Int32) -> None:
    first = _terms_for(crew) + 16 * (opaque_thread_index() & (STRIP_THREADS - 1))
    for index, term in enumerate(pack_two_terms(state)):
        store_vector(first + index * _TERM_BYTES, term)
    merging_turn(crew).arrive()


def _load_map(strip: Strip, segment: Int32) -> tuple[Fragment, list[list[Pair]]]:
    """Returns the warp's part of B, and its columns of F: for each step of depth, two blocks."""
    first = _block_address(transition_address(strip.scratch, strip.slot(segment)), 0, 2 * own_block())
    offsets = [(block * STRIPS + step) * _BLOCK_BYTES for step in range(STRIPS) for block in (0, 1)]
    transition = [load_vector(Pair, first + offset) for offset in offsets]
    return strip.load(segment), transition


def _multiply_add(exchange: Int32, transition: list[list[Pair]], offset: Fragment) -> Fragment:
    """Three of the four products of terms: that of the two remainders is below the precision of either."""
    sums = [offset[:4], offset[4:]]
    for step in range(STRIPS):
        terms = [
            load_vector(Pair, exchange + term * _TERM_BYTES + 16 * (WARP * step + lane_index())) for term in (0, 1)
        ]
        for block in (0, 1):
            product = None
            for left, right in ((0, 1), (1, 0), (0, 0)):
                product = warp_mma(terms[left], transition[2 * step + block][2 * right : 2 * right + 2], product)
            assert product
            # Tensor cores truncate as they add, which over many segments would shrink the state.
            sums[block] = plus(sums[block], product)
    return sums[0] + sums[1]
