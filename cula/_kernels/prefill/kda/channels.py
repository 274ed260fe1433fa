"""A warpgroup's view of a tile in which each thread holds one channel, and all of that channel's tokens.

`ldmatrix.trans` gives that view without bank conflicts if the eight rows of each block are two neighbouring tokens
of four units that lie two apart.
"""

from collections.abc import Sequence

from cutlass import Float32, Int32

from cula._device.memory import load, load_vector
from cula._device.ptx import Pair, lane_index, multiply_pairs, pack, pack_two_terms, thread_index, unpack
from cula._device.tiles import ROW_BYTES, Tile, load_blocks, store_blocks
from cula._plan.spec import CHUNK

OCTET = 8  # tokens that one instruction moves
OCTETS = CHUNK // OCTET


def _unit(quarter: Int32) -> Int32:
    warp = (thread_index() >> 5) & 3
    return 8 * (warp >> 1) + 2 * quarter + (warp & 1)


def own_channel() -> Int32:
    return 8 * _unit(lane_index() & 3) + (lane_index() >> 2)


def _address(tile: Tile, octet: int) -> Int32:
    lane = lane_index()
    return tile.unit(2 * (lane >> 3) + (lane & 1), _unit((lane >> 1) & 3)) + octet * OCTET * ROW_BYTES


def load_octet(tile: Tile, octet: int) -> list[Pair]:
    return load_blocks(_address(tile, octet), transposed=True)


def load_scaled_octet(tile: Tile, powers: Int32, octet: int) -> list[Pair]:
    """Multiplies each token by its entry of `powers`, a vector of bf16."""
    return multiply_pairs(load_octet(tile, octet), load_vector(Pair, powers + 2 * OCTET * octet))


def store_octet(tile: Tile, octet: int, tokens: Sequence[Pair]) -> None:
    store_blocks(_address(tile, octet), tokens, transposed=True)


def store_weighted_octet(tile: Tile, octet: int, tokens: Sequence[Pair], weights: Sequence[Float32]) -> None:
    """Weights are rounded before they multiply: one near 1 then leaves its token exact, which repeated keys need."""
    store_octet(tile, octet, multiply_pairs(tokens, pack(weights)))


def store_two_terms(tiles: tuple[Tile, Tile], octet: int, tokens: Sequence[Pair], weights: Sequence[Float32]) -> None:
    """Stores the weighted tokens to 16 bits: rounded, and what the rounding left out."""
    terms = pack_two_terms([token * weight for token, weight in zip(unpack(tokens), weights, strict=True)])
    for tile, term in zip(tiles, terms, strict=True):
        store_octet(tile, octet, term)


def load_floats(tile: Tile, item_bytes: int) -> list[Float32]:
    if item_bytes == 2:
        return [value for octet in range(OCTETS) for value in unpack(load_octet(tile, octet))]
    channel = own_channel()
    first_octet = [tile.unit(token, channel >> 2) + 4 * (channel & 3) for token in range(OCTET)]
    return [load(Float32, address + octet * OCTET * ROW_BYTES) for octet in range(OCTETS) for address in first_octet]


def running_products(start: Float32, factors: Sequence[Float32]) -> list[Float32]:
    """Returns start, start * factors[0], and so on. Unlike sums of logarithms, these lose nothing after a spike."""
    products = [start]
    for factor in factors:
        products.append(products[-1] * factor)
    return products


def products_after(start: Float32, factors: Sequence[Float32]) -> list[Float32]:
    """For each token, `start` times the factors of all later tokens."""
    return running_products(start, factors[:0:-1])[::-1]


def octet_of(values: list[Float32], octet: int) -> list[Float32]:
    return values[OCTET * octet : OCTET * (octet + 1)]
