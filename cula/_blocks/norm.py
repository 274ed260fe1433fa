"""The norms of q and k."""

from typing import Any

from cutlass import Float32, Int32

from cula._device.mma import warp_mma
from cula._device.ptx import as_bits, as_float, fmax, lane_index, rsqrt, select, shuffle
from cula._device.tiles import Tile, load_blocks
from cula._plan.spec import HEAD_SIZE

_EPSILON = 1e-6


def norm_factor(squares: Float32, normalize: Int32) -> Float32:
    """What a row is multiplied by, given the sum of its squares."""
    return select(normalize != 0, rsqrt(squares + _EPSILON), 1.0)


def own_row() -> Int32:
    """Which of a warp's 16 rows `sum_squares` gives to this lane. Lanes 4g and 4g + 1 get rows g and g + 8."""
    return (lane_index() >> 2) + 8 * (lane_index() & 1)


def sum_squares(tile: Tile, first_row: Any) -> Float32:
    """Takes 16 rows' sums of squares from the diagonal of their Gram matrix: tensor cores need no conversions."""
    lane, upper, lower = lane_index(), None, None
    # Any order of columns will do. In `Tile.block`'s, the addresses would be kept for later stores, and spill.
    for unit in (8 * slab + step for slab in range(HEAD_SIZE // 64) for step in range(4)):
        rows = load_blocks(tile.from_row(first_row).unit(lane & 15, unit + 4 * (lane >> 4)))
        upper, lower = warp_mma(rows, rows[0::2], upper), warp_mma(rows, rows[1::2], lower)
    assert upper and lower
    odd_row, holder = (lane & 4) != 0, (lane & 28) + (lane >> 3)
    upper_sum, lower_sum = (shuffle(select(odd_row, two[1], two[0]), holder) for two in (upper[:2], lower[2:]))
    return select((lane & 1) != 0, lower_sum, upper_sum)


def split_norm_factor(squares: Float32, normalize: Int32) -> tuple[Float32, Float32]:
    """Returns a power of two that brings the row's norm into [1, 2), and the rest of the row's factor.

    The power is exact in bf16, and keeps tiles in range even with the norm off. The rest is applied in fp32.
    """
    exponent = ((as_bits(fmax(squares, 2.0**-100)) >> 23) - 127) >> 1
    return as_float((127 - exponent) << 23), norm_factor(squares, normalize) * as_float((127 + exponent) << 23)
