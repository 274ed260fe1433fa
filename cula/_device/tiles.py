"""Tiles in shared memory, in the 128-byte swizzle that TMA and `wgmma` share, and their moves to and from registers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32

from cula._device.ptx import Pair, asm, lane_index, registers

ROW_BYTES = 128
UNIT_BYTES = 16  # the swizzle moves units of eight 16-bit columns


@dataclass(frozen=True)
class Tile:
    """A matrix cut into slabs 128 bytes wide. Each slab is row-major and aligned to 1024 bytes."""

    address: Int32
    slab_stride: int

    def from_row(self, row: Any) -> "Tile":
        """The rows from a multiple of 8 on."""
        return Tile(self.address + row * ROW_BYTES, self.slab_stride)

    def slab(self, index: Any) -> Int32:
        return self.address + index * self.slab_stride

    def unit(self, row: Any, unit: Any) -> Int32:
        """The address of one 16-byte unit of a row."""
        return self.address + ((unit >> 3) * self.slab_stride + row * ROW_BYTES + ((unit ^ row) & 7) * UNIT_BYTES)

    def block(self, row: Any, column: Any, across_first: bool = False) -> Int32:
        """This lane's address for moving the 16 x 16 block there as four 8 x 8 blocks, in fragment order by default."""
        lane = lane_index()
        down, across = (lane >> 3) & 1, lane >> 4
        if across_first:
            down, across = across, down
        unit = column >> 3
        within = Tile(self.from_row(row).slab(unit >> 3), self.slab_stride)
        return within.unit(8 * down + (lane & 7), (unit & 7) + across)


def load_blocks(address: Int32, transposed: bool = False, count: int = 4) -> list[Pair]:
    """Loads 8 x 8 blocks, whose rows the lanes address in turn."""
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {registers(0, count)}, [${count}];"
    return asm(text, [Pair] * count, address)


def store_blocks(address: Int32, blocks: Sequence[Pair], transposed: bool = False) -> None:
    asm(
        f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 [$0], {registers(1, 4)};",
        (),
        address,
        *blocks,
    )


def store_fragment(tile: Tile, row: Any, column: int, fragment: Sequence[Pair]) -> None:
    """Writes 16 rows of 16, 32 or 64 columns, from a multiple of that many on."""
    # The swizzle is an exclusive or, so each further address is one instruction. ptxas would work each out in full.
    first = tile.block(row, column)
    for step in range(len(fragment) // 4):
        store_blocks(first ^ (2 * UNIT_BYTES * step), fragment[4 * step : 4 * step + 4])


def load_transposed_fragment(tile: Tile, rows: int, column: Any) -> list[Pair]:
    """Reads 16 columns of the tile as the rows of a fragment."""
    blocks = [load_blocks(tile.block(row, column, across_first=True), transposed=True) for row in range(0, rows, 16)]
    return [pair for block in blocks for pair in block]


def store_transposed_fragment(tile: Tile, column: Any, fragment: Sequence[Pair]) -> None:
    for step in range(len(fragment) // 4):
        address = tile.block(16 * step, column, across_first=True)
        store_blocks(address, fragment[4 * step : 4 * step + 4], transposed=True)
