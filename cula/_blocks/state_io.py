"""Moves a [V, K] state between global memory and the accumulators of eight warps, 16 rows each."""

from cutlass import BFloat16, Boolean, Float32, Int32, Int64, cute, range_constexpr

from cula._blocks.sequences import Port
from cula._blocks.tables import STRIPS, handoff_flag
from cula._device.barriers import await_flag, raise_flag
from cula._device.memory import load, load_vector, store, store_vector
from cula._device.mma import Fragment
from cula._device.ptx import Pair, fragment_offsets, lane_index, pack, select, shuffle_across, unpack
from cula._plan.arguments import StateKind
from cula._plan.spec import HEAD_SIZE

STATE_WARPS = STRIPS
STATE_REGISTERS = HEAD_SIZE // 2

_OFFSETS = fragment_offsets(HEAD_SIZE)
# The dtype of each user layout, in the order of `StateKind`, and whether it is transposed.
_LAYOUTS = [(Float32, False), (BFloat16, False), (Float32, True), (BFloat16, True)]


def _corner(warp: Int32) -> tuple[Int32, Int32]:
    return 16 * warp + (lane_index() >> 2), 2 * (lane_index() & 3)


def _addresses(matrix: Int64, warp: Int32, item_bytes: int, transposed: bool) -> list[Int64]:
    row_bytes, column_bytes = (item_bytes, HEAD_SIZE * item_bytes)[:: 1 if transposed else -1]
    first_row, first_column = _corner(warp)
    if not transposed:
        first_column += 6 * (lane_index() & 1)  # as `_trade` leaves them
    first = matrix + (first_row * row_bytes + first_column * column_bytes)
    offsets = _OFFSETS if transposed else [(row, column) for column in range(0, HEAD_SIZE, 16) for row in (0, 8)]
    return [first + (row * row_bytes + column * column_bytes) for row, column in offsets]


def _trade(left: list, right: list) -> tuple[list, list]:
    """Even lanes end with both `left`s of a pair of lanes, and odd lanes with both `right`s. It undoes itself."""
    is_odd = (lane_index() & 1) != 0
    received = [shuffle_across(word, 1) for word in select(is_odd, left, right)]
    return select(is_odd, received, left), select(is_odd, right, received)


def _read_matrix(matrix: Int64, warp: Int32, dtype: type, transposed: bool) -> Fragment:
    addresses = _addresses(matrix, warp, 4 if dtype is Float32 else 2, transposed)
    if transposed:
        return [Float32(load(dtype, address)) for address in addresses]
    count, state = 2 if dtype is Float32 else 1, []
    fours = [load_vector(Float32 if dtype is Float32 else Pair, address, 2 * count) for address in addresses]
    for both_rows in zip(fours[::2], fours[1::2], strict=True):
        (upper_left, upper_right), (lower_left, lower_right) = (_trade(x[:count], x[count:]) for x in both_rows)
        state += upper_left + lower_left + upper_right + lower_right
    return state if dtype is Float32 else unpack(state)


def _write_matrix(matrix: Int64, warp: Int32, state: Fragment, dtype: type, transposed: bool) -> None:
    for index, address in enumerate(_addresses(matrix, warp, 4 if dtype is Float32 else 2, transposed)):
        if transposed:
            store(address, dtype(state[index]))
        else:
            first = 8 * (index // 2) + 2 * (index % 2)
            twos = (state[start : start + 2] for start in (first, first + 4))
            left, right = _trade(*(two if dtype is Float32 else pack(two) for two in twos))
            store_vector(address, left + right)


def _scratch_addresses(matrix: Int64, warp: Int32, column: Int32 | int, columns: int) -> list[Int64]:
    first = matrix + (16 * lane_index() + 4 * 16 * (HEAD_SIZE * warp + column))
    return [first + 4 * 16 * across for across in range(0, columns, 8)]


def read_scratch(matrix: Int64, warp: Int32, column: Int32 | int = 0, columns: int = HEAD_SIZE) -> Fragment:
    return [x for address in _scratch_addresses(matrix, warp, column, columns) for x in load_vector(Float32, address)]


def write_scratch(matrix: Int64, warp: Int32, fragment: Fragment, column: Int32 | int = 0) -> None:
    for index, address in enumerate(_scratch_addresses(matrix, warp, column, 2 * len(fragment))):
        store_vector(address, fragment[4 * index : 4 * index + 4])


def _is_scratch(port: Port) -> Boolean:
    return (port.kind == StateKind.SCRATCH.value) | (port.kind == StateKind.HANDOFF.value)


def identity_times(value: Float32, warp: Int32) -> Fragment:
    first_row, first_column = _corner(warp)
    return [select(first_row - first_column == column - row, value, 0.0) for row, column in _OFFSETS]


@cute.jit
def load_state(port: Port, warp: Int32) -> Fragment:
    state = [Float32(0)] * STATE_REGISTERS
    if port.kind == StateKind.HANDOFF.value:
        await_flag(handoff_flag(port.address), STATE_WARPS)
    if _is_scratch(port):
        state = read_scratch(port.address, warp)
    for kind in range_constexpr(len(_LAYOUTS)):
        if port.kind == kind:
            state = _read_matrix(port.address, warp, *_LAYOUTS[kind])
    return state


@cute.jit
def store_state(port: Port, warp: Int32, state: Fragment) -> None:
    for kind in range_constexpr(len(_LAYOUTS)):
        if port.kind == kind:
            _write_matrix(port.address, warp, state, *_LAYOUTS[kind])
    if _is_scratch(port):
        write_scratch(port.address, warp, state)
    if port.kind == StateKind.HANDOFF.value:
        raise_flag(handoff_flag(port.address))
