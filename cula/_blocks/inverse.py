"""(I + L)^-1 for a strictly lower 32 x 32 matrix L, in the registers of two warps that hold 16 rows each.

Blocks of 8 x 8 on the diagonal are inverted by substitution in fp32, which unlike a power series is stable on repeated
keys. They are merged twice in fp16, by [[A, 0], [C, B]]^-1 = [[A', 0], [-B' C A', B']].
"""

from typing import Any

from cutlass import Boolean, Float32, Int32, cute

from cula._device.barriers import NamedBarrier
from cula._device.mma import Fragment, warp_mma
from cula._device.ptx import Pair, fma, fragment_offsets, lane_index, pack, select, shuffle, transpose_block
from cula._device.tiles import load_blocks, store_blocks


def keep_lower(fragment: Fragment, diagonal: Any) -> Fragment:
    """Zeroes what lies right of column `row + diagonal`. It selects, because that part may hold inf and NaN."""
    reach = (lane_index() >> 2) - 2 * (lane_index() & 3) + diagonal
    return [
        select(reach >= column - row, value, 0.0)
        for value, (row, column) in zip(fragment, fragment_offsets(2 * len(fragment)), strict=True)
    ]


def _invert_8(lower: Fragment) -> Fragment:
    lane = lane_index()
    below = [-value for value in keep_lower(lower, -1)]
    inverse = below
    for step in range(1, 7):
        weight = shuffle(below[step % 2], (lane & 28) + step // 2)
        inverse = [fma(weight, shuffle(value, 4 * step, own_bits=3), value) for value in inverse]
    return [select((lane >> 2) == 2 * (lane & 3) + index, 1.0, value) for index, value in enumerate(inverse)]


def _as_b_operand(fragment: Fragment) -> list[Pair]:
    return [transpose_block(block) for block in pack(fragment, "f16")]


def _negate(fragment: Fragment) -> Fragment:
    return [-value for value in fragment]


def _invert_16(lower: Fragment) -> Fragment:
    first, second = _invert_8(lower[:2]), _invert_8(lower[6:])
    corner = second
    for factor in (_negate(lower[2:4]), first):
        corner = warp_mma([*pack(corner, "f16"), Pair(0)], _as_b_operand(factor), dtype="f16")[:2]
    return [*first, *corner, Float32(0), Float32(0), *second]


def _multiply_16(a: Fragment, b: list[Pair]) -> Fragment:
    rows = pack(a, "f16")
    return warp_mma(rows, b[:2], dtype="f16") + warp_mma(rows, b[2:], dtype="f16")


@cute.jit
def invert(lower: Fragment, is_second_warp: Boolean, exchange: Int32, both_warps: NamedBarrier) -> Fragment:
    """`lower` may hold anything on and above the diagonal. `exchange` is the lane's address in a free 16 x 16 block."""
    diagonal = _invert_16(select(is_second_warp, lower[8:], lower[:8]))
    inverse = diagonal + [Float32(0)] * 8
    if is_second_warp:
        partial = _multiply_16(diagonal, _as_b_operand(_negate(lower[:8])))
        both_warps.sync()
        inverse = _multiply_16(partial, load_blocks(exchange, transposed=True)) + diagonal
    else:
        store_blocks(exchange, pack(diagonal, "f16"))
        both_warps.arrive()
    return inverse
