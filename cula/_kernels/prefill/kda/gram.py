"""Writes a chunk's decayed tiles and forms their Gram matrix.

Entry (i, j) of that matrix is the sum over channels of x_i k_j P_i / P_j, where x is k in rows 0 to 31 and q in rows 32
to 63. Only j <= i means anything; the rest may overflow.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, const_expr, cute, range_constexpr

from cula._device.barriers import NamedBarrier, fence_async_proxy, sync_warp
from cula._device.mma import Fragment, Operand
from cula._device.ptx import WARP, Pair, fmax, lane_index, pin, reciprocal, select, thread_index
from cula._device.tiles import Tile
from cula._kernels.prefill.context import Context
from cula._kernels.prefill.kda.channels import (
    OCTET,
    OCTETS,
    load_octet,
    load_scaled_octet,
    octet_of,
    products_after,
    running_products,
    store_octet,
    store_two_terms,
    store_weighted_octet,
)
from cula._kernels.prefill.kda.stage import ANCHOR, KdaStage
from cula._plan.spec import CHUNK, HEAD_SIZE

# In a steep chunk each quad of tokens has its own anchor, which spans it if no decay is under the floor.
_QUAD = 4
_LEVELS = 4  # blocks of 4, 8, 16 and 32 tokens
_QUAD_ANCHOR = 2.0**108
_DECAY_FLOOR = 2.0**-72


@dataclass(frozen=True)
class Decays:
    """One chunk in the hands of a warpgroup, with the thread's channel's decay at each token."""

    context: Context
    stage: KdaStage
    warpgroup: NamedBarrier
    tokens: list[Float32]
    is_scaled: bool = False
    """Whether k and q have been multiplied by their rows' powers in place."""

    def k(self, octet: int) -> list[Pair]:
        return self._load(self.stage.k, self.stage.row_powers, octet)

    def q(self, octet: int) -> list[Pair]:
        return self._load(self.stage.q, self.stage.row_powers + 2 * CHUNK, octet)

    def _load(self, tile: Tile, powers: Int32, octet: int) -> list[Pair]:
        return load_octet(tile, octet) if self.is_scaled else load_scaled_octet(tile, powers, octet)


@cute.jit
def write_tiles_and_gram(decays: Constexpr[Decays], steep: Boolean | bool, spare: Tile) -> Fragment:
    if const_expr(not decays.context.has_queries):
        # A pre-scan lacks the registers to keep k for long, and the product would race with a second term in q's rows.
        _write_final_keys(decays, decays.k)
    gram = [Float32(0)] * (CHUNK // 2)
    if steep:
        gram = _steep_gram(_scale_in_place(decays), spare)
    else:
        gram = _gentle_gram(decays)
    return gram


def _gentle_gram(decays: Decays) -> Fragment:
    """For a chunk that one anchor spans: the tiles that the state needs serve as the rows."""
    stage = decays.stage
    keys, at_end = _write_decayed(decays)
    undoing = products_after(reciprocal(at_end), decays.tokens)
    for octet in reversed(range(OCTETS)):
        store_weighted_octet(stage.undone_k, octet, keys[octet], octet_of(undoing, octet))
    product = _start_product(decays, stage.k, stage.undone_k)
    if decays.context.has_queries:
        _write_final_keys(decays, keys.__getitem__)
    return _finish_product(decays, product)


def _scale_in_place(decays: Decays) -> Decays:
    """Once, and not in each of the passes that read them. For k alone that saves little, and spills."""
    if not decays.context.has_queries:
        return decays
    for tile, load in ((decays.stage.k, decays.k), (decays.stage.q, decays.q)):
        for octet, tokens in enumerate([load(octet) for octet in range(OCTETS)]):
            store_octet(tile, octet, tokens)
    sync_warp()
    return replace(decays, is_scaled=True)


@cute.jit
def _steep_gram(decays: Constexpr[Decays], spare: Tile) -> Fragment:
    """For gates of any depth, by halving: a pair of tokens is settled by the smallest block that holds both."""
    rows, is_second_half = decays.stage.undone_k, (thread_index() & WARP) != 0
    # The warp's 16 tokens against themselves, and against the first half's. The latter come last, to spare registers.
    own = earlier = [Float32(0)] * (CHUNK // 4)
    # A real loop: in straight code ptxas starts on the next pass's weights early, and spills.
    for level in cutlass.range(_LEVELS, unroll=1):
        if level == 0:
            _write_quads(decays, rows, spare)
        for known in range_constexpr(1, _LEVELS):
            if level == known:
                _write_halves(decays, rows, _QUAD << known)
        columns = Tile(select(level == 0, spare.address, rows.address), rows.slab_stride)
        product = _finish_product(decays, _start_product(decays, rows, columns))
        earlier, settled = product[: len(own)], select(level == 0, 0, _QUAD // 2 << level)
        own = _take_blocks(settled, own, select(is_second_half, product[len(own) :], earlier))
    keys, _ = _write_decayed(decays)
    if const_expr(decays.context.has_queries):
        _write_final_keys(decays, keys.__getitem__)
    return select(is_second_half, earlier, own) + own


def _write_halves(decays: Decays, rows: Tile, size: int) -> None:
    """Between the halves of a block, each token is weighted by its decay to or from the middle, and only shrinks."""
    tokens, weights = pin(decays.tokens), []
    for middle in range(size // 2, CHUNK, size):
        weights += products_after(Float32(1), tokens[middle - size // 2 : middle])
        weights += running_products(Float32(1), tokens[middle : middle + size // 2])[1:]
    for octet in range(OCTETS):
        # A query meets only earlier keys, so none in a first half counts.
        has_second_half = size == OCTET or OCTET * octet % size >= size // 2
        _write_rows(decays, rows, octet, octet_of(weights, octet), has_second_half)


def _write_quads(decays: Decays, rows: Tile, columns: Tile) -> None:
    tokens = pin(decays.tokens)
    for octet in range(OCTETS):
        row_weights, column_weights = [], []
        for first in range(OCTET * octet, OCTET * (octet + 1), _QUAD):
            floored = [fmax(decay, _DECAY_FLOOR) for decay in tokens[first : first + _QUAD]]
            row_weights += running_products(Float32(_QUAD_ANCHOR), floored[1:])
            column_weights += products_after(reciprocal(row_weights[-1]), floored)
        store_weighted_octet(columns, octet, _write_rows(decays, rows, octet, row_weights), column_weights)


def _take_blocks(size: Int32, inside: Fragment, outside: Fragment) -> Fragment:
    """`inside` where the row's and the column's tokens are in the same block of `size`."""
    row, column = lane_index() >> 2, 2 * (lane_index() & 3)
    return [
        select((row + 8 * (index // 2 % 2)) ^ (column + 8 * (index // 4)) < size, *values)
        for index, values in enumerate(zip(inside, outside, strict=True))
    ]


def _write_rows(decays: Decays, rows: Tile, octet: int, weights: list[Float32], with_q: bool = True) -> list[Pair]:
    """Writes an octet of k and, 32 rows down, of q. Returns k before its weights."""
    # Both loads come first, because ptxas moves none above a store.
    keys, queries = decays.k(octet), decays.q(octet) if with_q and decays.context.has_queries else None
    store_weighted_octet(rows, octet, keys, weights)
    if queries:
        store_weighted_octet(rows.from_row(CHUNK), octet, queries, weights)
    return keys


def _write_decayed(decays: Decays) -> tuple[list[list[Pair]], Float32]:
    """Writes decayed_k and decayed_q. Returns the octets of k, and A P_32."""
    since_start = running_products(Float32(ANCHOR), decays.tokens)[1:]
    keys = [_write_rows(decays, decays.stage.k, octet, octet_of(since_start, octet)) for octet in range(OCTETS)]
    return keys, since_start[-1]


def _write_final_keys(decays: Decays, keys: Callable[[int], list[Pair]]) -> None:
    stage, until_end = decays.stage, products_after(Float32(1), decays.tokens)
    for octet in reversed(range(OCTETS)):
        if decays.context.rule.reads_queries:
            store_weighted_octet(stage.final_k, octet, keys(octet), octet_of(until_end, octet))
        else:
            store_two_terms((stage.final_k, stage.final_k_rest), octet, keys(octet), octet_of(until_end, octet))


def _start_product(decays: Decays, rows: Tile, columns: Tile) -> Fragment:
    fence_async_proxy()
    decays.warpgroup.sync()
    return decays.context.mma.start(rows, Operand(columns, CHUNK), HEAD_SIZE)


def _finish_product(decays: Decays, product: Fragment) -> Fragment:
    """Both of its tiles may be overwritten when this returns."""
    product = decays.context.mma.finish(product)
    decays.warpgroup.sync()
    return product
