"""The chunk kernel's shared memory: a ring of stages, each of which carries one chunk from its load to its store."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32

from cula._blocks.duties import Share
from cula._blocks.walk import Cursor, Run
from cula._device.barriers import BARRIER_BYTES, Barrier
from cula._device.memory import load_record, record_bytes
from cula._device.ptx import select
from cula._device.tiles import ROW_BYTES, Tile
from cula._plan.arguments import Wide
from cula._plan.spec import CHUNK, SHARED_BYTES

PREPARERS = 2  # warpgroups, which take chunks in turn

SLAB_BYTES = CHUNK * ROW_BYTES
TILE_BYTES = 2 * SLAB_BYTES


class Chunk(NamedTuple):
    """All that the roles know of a chunk."""

    run: Run
    betas: Wide
    """The address of its first beta, if the rule has betas."""
    key_head: int
    live_rows: int
    """The rows that hold tokens: none of a padding sequence's."""


def place(start: int, **sizes: int) -> tuple[dict[str, int], int]:
    """Returns each part's offset, aligned to 16 bytes, and the end of all."""
    offsets = {}
    for name, size in sizes.items():
        offsets[name], start = start, start + -(-size // 16) * 16
    return offsets, start


_NOTES, COMMON_NOTES_BYTES = place(0, even=record_bytes(Chunk), odd=record_bytes(Chunk), barriers=3 * BARRIER_BYTES)
_WALK, _WALK_BYTES = place(
    0, cursor=record_bytes(Cursor), share=record_bytes(Share), barriers=2 * BARRIER_BYTES, claim=4
)
COMMON_TILE_BYTES = 3 * TILE_BYTES


class Stage(NamedTuple):
    """A stage on one lap of the ring. A rule's subclass adds its own tiles and notes after these."""

    tiles: Int32
    notes: Int32
    parity: Int32
    """Of the lap, and so of the barriers' phase."""

    def next_lap(self) -> "Stage":
        return self._replace(parity=self.parity ^ 1)

    @property
    def k(self) -> Tile:
        """Its rows 32 to 63 are q's, so that both are one operand."""
        return Tile(self.tiles, 2 * SLAB_BYTES)

    @property
    def q(self) -> Tile:
        return self.k.from_row(CHUNK)

    @property
    def v(self) -> Tile:
        """The output replaces it."""
        return Tile(self.tiles + 2 * TILE_BYTES, SLAB_BYTES)

    @property
    def chunk_address(self) -> Int32:
        """A chunk is described a lap ahead, while the stage still holds the one before."""
        return self.notes + _NOTES["even"] + self.parity * (_NOTES["odd"] - _NOTES["even"])

    def read_chunk(self) -> Chunk:
        return load_record(Chunk, self.chunk_address)

    @property
    def loaded(self) -> Barrier:
        return Barrier(self.notes + _NOTES["barriers"])

    @property
    def prepared(self) -> Barrier:
        return Barrier(self.loaded.address + BARRIER_BYTES)

    @property
    def consumed(self) -> Barrier:
        return Barrier(self.loaded.address + 2 * BARRIER_BYTES)


@dataclass(frozen=True)
class RingLayout:
    stage_type: type[Stage]
    tile_bytes: int
    notes_bytes: int
    """Both of one stage."""
    stages: int
    spare_bytes: int = 0

    @property
    def size(self) -> int:
        return self.stages * (self.tile_bytes + self.notes_bytes) + self.spare_bytes + _WALK_BYTES


def first_that_fits(arch: str, layouts: Iterable[RingLayout]) -> RingLayout:
    return next(layout for layout in layouts if layout.size <= SHARED_BYTES[arch])


@dataclass(frozen=True)
class Ring:
    """Chunk n uses stage n % stages."""

    address: Int32
    layout: RingLayout

    @property
    def stages(self) -> int:
        return self.layout.stages

    def stage(self, index: Int32) -> Any:
        """On the first lap."""
        layout = self.layout
        notes = self._walk + (index - self.stages) * layout.notes_bytes
        return layout.stage_type(self.address + index * layout.tile_bytes, notes, Int32(0))

    def advance(self, stage: Stage, chunks: int) -> Any:
        """Goes on by at most a lap."""
        layout = self.layout
        wraps = stage.tiles >= self.address + (self.stages - chunks) * layout.tile_bytes
        step = select(wraps, chunks - self.stages, chunks)
        tiles, notes = stage.tiles + step * layout.tile_bytes, stage.notes + step * layout.notes_bytes
        return layout.stage_type(tiles, notes, stage.parity ^ Int32(wraps))

    @property
    def spare(self) -> Int32:
        return self.address + self.stages * self.layout.tile_bytes

    @property
    def _walk(self) -> Int32:
        return self.address + (self.layout.size - _WALK_BYTES)

    @property
    def cursor(self) -> Int32:
        return self._walk + _WALK["cursor"]

    @property
    def share_address(self) -> Int32:
        return self._walk + _WALK["share"]

    def read_share(self) -> Share:
        return load_record(Share, self.share_address)

    @property
    def turn(self) -> Barrier:
        """Its phase n ends when chunk n has been described, and the cursor is free."""
        return Barrier(self._walk + _WALK["barriers"])

    @property
    def borrowed_tiles(self) -> Int32:
        """The last stage's, which the merge has before its first chunk."""
        return self.stage(Int32(self.stages - 1)).tiles

    @property
    def returned(self) -> Barrier:
        """Its one phase ends when those are free."""
        return Barrier(self.turn.address + BARRIER_BYTES)

    @property
    def claim(self) -> Int32:
        """The number of the band that the merge has taken."""
        return self._walk + _WALK["claim"]
