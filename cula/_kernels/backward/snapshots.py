"""What the sweeps leave for the groups: the state before each group, and the state's gradient after each chunk."""

from cutlass import Int32, Int64

from cula._blocks.state_io import STATE_WARPS
from cula._device.memory import load_vector, store_vector
from cula._device.ptx import WARP, Pair, divide, lane_index, thread_index, transpose_block
from cula._plan.arguments import Batch
from cula._plan.backward import GROUP, STATE_GRADIENT_BYTES, find_slot
from cula._plan.scratch import MATRIX_BYTES
from cula._plan.spec import CHUNK

_BLOCK_BYTES = 16 * WARP  # 16 x 16 values, as a warp's registers hold them
_COLUMN_BYTES = STATE_WARPS * _BLOCK_BYTES


def state_address(states: Int64, batch: Batch, row: Int32, head: Int32) -> Int64:
    """Of the group that starts at `row` of the whole batch. Those that have a snapshot lie at least a group apart."""
    return states + (Int64(divide(row, GROUP)) * batch.heads + head) * MATRIX_BYTES


def state_gradient_address(gradients: Int64, batch: Batch, sequence: Int32, row: Int32, head: Int32) -> Int64:
    return gradients + (Int64(find_slot(row, sequence, CHUNK)) * batch.heads + head) * STATE_GRADIENT_BYTES


def store_state_gradient(matrix: Int64, rows: list[Pair]) -> None:
    """Takes a warp's 16 rows of [V, K]. The blocks of one column lie together."""
    first = matrix + 16 * thread_index()
    for index in range(STATE_WARPS):
        store_vector(first + index * _COLUMN_BYTES, rows[4 * index : 4 * index + 4])


def fetch_state_gradient(matrix: Int64, warp: Int32) -> list[list[Pair]]:
    """Starts to read a warp's 16 columns. Nothing waits for them until `transpose_blocks`."""
    first = matrix + (warp * _COLUMN_BYTES + 16 * lane_index())
    return [load_vector(Pair, first + index * _BLOCK_BYTES) for index in range(STATE_WARPS)]


def transpose_blocks(blocks: list[list[Pair]]) -> list[Pair]:
    """Gives the warp's 16 rows of [K, V]."""
    return [transpose_block(block[index]) for block in blocks for index in (0, 2, 1, 3)]
