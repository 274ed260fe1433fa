"""What a stage holds of a KDA chunk. Tiles are rewritten in place. With P the decay from its start and A the anchor:

loaded     prepared                            after the Gram matrix
k          decayed_k  = k A P
q          decayed_q  = q A P
g          undone_k   = k / (A P)              solution: T as two terms, and the scores M
(fp32 g)   final_k    = k P_32 / P
"""

from cutlass import Int32

from cula._device.tiles import Tile
from cula._kernels.prefill.ring import (
    COMMON_NOTES_BYTES,
    COMMON_TILE_BYTES,
    PREPARERS,
    SLAB_BYTES,
    TILE_BYTES,
    Ring,
    RingLayout,
    Stage,
    place,
)
from cula._plan.spec import CHUNK, HEAD_SIZE

# A chunk at the gentle bound decays by 2^-231, which the anchor centres in bf16's range.
ANCHOR = 2.0**116
DEEPEST_CHUNK = -231.0
DEEPEST_TOKEN = -125.0  # below this, a token's own decay underflows
# The state is held times this, so that its products with anchored tiles stay in range.
STATE_SHIFT = 2.0**-58

STAGE_TILE_BYTES = COMMON_TILE_BYTES + 2 * TILE_BYTES

# Columns of the solution tile.
INVERSE_COLUMN, SCORES_COLUMN, EXCHANGE_COLUMN = 0, 64, 96

_NOTES, _NOTES_BYTES = place(
    COMMON_NOTES_BYTES,
    decay=4 * HEAD_SIZE,
    row_scales=4 * 2 * CHUNK,
    row_powers=2 * 2 * CHUNK,
    solution_scales=4 * CHUNK,
    gram_scales=4 * 2 * CHUNK,
)


class KdaStage(Stage):
    @property
    def undone_k(self) -> Tile:
        return Tile(self.tiles + COMMON_TILE_BYTES, 2 * SLAB_BYTES)

    @property
    def final_k(self) -> Tile:
        return self.undone_k.from_row(CHUNK)

    @property
    def final_k_rest(self) -> Tile:
        """A second term, for which only a rule that reads no queries has room."""
        return self.q

    @property
    def solution(self) -> Tile:
        return self.undone_k

    def g(self, item_bytes: int) -> Tile:
        return self.undone_k if item_bytes == 2 else Tile(self.undone_k.address, SLAB_BYTES)

    @property
    def decay(self) -> Int32:
        """P_32 of each channel."""
        return self.notes + _NOTES["decay"]

    @property
    def row_scales(self) -> Int32:
        """For each row of k, then of q: what turns its product with the shifted state into the true one."""
        return self.notes + _NOTES["row_scales"]

    @property
    def row_powers(self) -> Int32:
        """For each row of k, then of q: the power of two that its tiles are scaled by, in bf16."""
        return self.notes + _NOTES["row_powers"]

    @property
    def solution_scales(self) -> Int32:
        """For each column of T."""
        return self.notes + _NOTES["solution_scales"]

    @property
    def betas(self) -> Int32:
        """For each token, until the solution's scales replace them."""
        return self.solution_scales

    @property
    def gram_scales(self) -> Int32:
        """For each row of the Gram matrix, beside the other row that its lanes hold."""
        return self.notes + _NOTES["gram_scales"]


def lay_out_ring(stages: int, steep: bool) -> RingLayout:
    return RingLayout(KdaStage, STAGE_TILE_BYTES, _NOTES_BYTES, stages, steep * PREPARERS * TILE_BYTES)


def spare_tile(ring: Ring, preparer: Int32) -> Tile:
    """Only kernels for steep gates have these."""
    return Tile(ring.spare + preparer * SLAB_BYTES, PREPARERS * SLAB_BYTES)
