"""Where a sequence's tokens and states are. Offsets and indices are clamped here, so no wrong one gets further."""

from typing import NamedTuple

from cutlass import Boolean, Int8, Int32, Int64, cute

from cula._device.memory import load, load_integer
from cula._device.ptx import maximum, minimum, select
from cula._plan.arguments import Batch, StateKind, States, Tokens, Wide
from cula._plan.spec import HEAD_SIZE


class Port(NamedTuple):
    """One head's state, as a source or a sink."""

    address: Wide
    kind: int


class Sequence(NamedTuple):
    batch: int
    start: int
    length: int
    slot: Wide
    """Negative for padding, which touches no state and outputs zeros."""


def make_port(kind: StateKind, address: Int64 | int = 0) -> Port:
    return Port(Int64(address), Int32(kind.value))


def select_port(condition: Boolean, if_true: Port, if_false: Port) -> Port:
    return Port(*select(condition, list(if_true), list(if_false)))


def clamp_offset(batch: Batch, offset: Int32 | Int64) -> Int32:
    return Int32(minimum(maximum(offset, 0), type(offset)(batch.tokens)))


def clamp_slot(batch: Batch, slot: Int64) -> Int64:
    return select((slot == batch.pad_index) | (slot >= batch.pool_size), -1, slot)


def load_offset(batch: Batch, index: Int32) -> Int32:
    return clamp_offset(batch, load_integer(batch.offsets, index))


@cute.jit
def find_sequence(batch: Batch, index: Int32) -> Sequence:
    row, start, end = index, Int32(0), batch.tokens
    if batch.offsets.address != 0:
        row, start, end = Int32(0), load_offset(batch, index), load_offset(batch, index + 1)
    slot = Int64(index)
    if batch.slots.address != 0:
        slot = clamp_slot(batch, load_integer(batch.slots, index))
    return Sequence(row, start, maximum(end - start, 0), slot)


def count_rows(batch: Batch) -> Int32:
    """Packed sequences share one row of the batch."""
    return select(batch.offsets.address != 0, 1, batch.sequences)


def element_index(tensor: Tokens, batch: Int32, token: Int32, head: Int32) -> Int64:
    return batch * tensor.batch_stride + token * tensor.token_stride + head * tensor.head_stride


def state_port(states: States, slot: Int64, head: Int32) -> Port:
    head_bytes = (HEAD_SIZE * HEAD_SIZE * 4) >> (states.kind & 1)
    address = states.address + slot * states.slot_stride + Int64(head) * head_bytes
    return Port(address, select(slot < 0, StateKind.NONE.value, states.kind))


@cute.jit
def initial_port(batch: Batch, index: Int32, sequence: Sequence, head: Int32) -> Port:
    port = state_port(batch.initial, sequence.slot, head)
    present = port.kind != StateKind.NONE.value
    if batch.has_initial != 0:
        present = present & (load(Int8, batch.has_initial + index) != 0)
    return select_port(present, port, make_port(StateKind.ZERO))
