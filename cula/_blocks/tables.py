"""The plan, as the planner writes it and the chunk kernel reads it.

A span is a stretch of one sequence, and a job is one head of a span: job = span * heads + head.
A pass is a span of the first round. Each of its jobs leaves a 128 x 128 matrix, in the slot of the job's own number.
"""

from typing import NamedTuple, TypeVar

from cutlass import Int32, Int64

from cula._device.memory import load_record, record_bytes, store_record
from cula._device.ptx import select
from cula._plan.arguments import Batch, Schedule, Wide
from cula._plan.scratch import HANDOFF_BYTES, MATRIX_BYTES, RECORD_BYTES, Scratch, lay_out
from cula._plan.spec import HEAD_SIZE

Entry = TypeVar("Entry", bound=tuple)

STRIPS = HEAD_SIZE // 16  # of a matrix's rows: a warp holds one, and a merger chains one at a time

FROM_INITIAL = -1  # Any other `source` of a span is the pass that leaves its starting state.


class Summary(NamedTuple):
    """Two counters that the chunk kernel's CTAs share, and how many CTAs each duty needs."""

    next_ticket: int
    finished: int
    """The warps that have stored their rows of a pass's matrix, and then also the mergers that are done."""
    prescans: int
    leads: int
    """The passes are the pre-scans, and then the first segment of each split."""
    mergers: int
    jobs: int
    """Of the main round."""
    levelled: int
    """Whether CTAs take their work from the cuts. Otherwise each takes one job."""


class Span(NamedTuple):
    work_before: Wide
    """Of all earlier spans, for one head."""
    sequence: int
    begin: int
    end: int
    source: int


class Split(NamedTuple):
    """A sequence that is cut into segments.

    The first round runs the first segment, output and all, and pre-scans the middle ones. The main round runs all but
    the first.
    """

    work_before: Wide
    sequence: int
    segments: int
    chunks: int
    """Of each middle segment."""
    first_span: int
    first_prescan: int
    leading_pass: int


class Cut(NamedTuple):
    """Where one CTA's share of the jobs ends and the next one's begins."""

    job: int
    chunk: int


def find_scratch(batch: Batch, schedule: Schedule) -> Scratch:
    return lay_out(schedule.scratch, Int64(batch.sequences), Int64(schedule.ctas), Int64(schedule.map_capacity))


def read_entry(entry_type: type[Entry], table: int, index: int = 0) -> Entry:
    return load_record(entry_type, table + Int64(index) * RECORD_BYTES)


def write_entry(table: int, index: int, entry: tuple) -> None:
    assert record_bytes(type(entry)) <= RECORD_BYTES
    store_record(table + Int64(index) * RECORD_BYTES, entry)


def finished_counter(scratch: Scratch) -> Int64:
    return scratch.summary + 4 * Summary._fields.index("finished")


def map_address(scratch: Scratch, slot: Int32) -> Int64:
    return scratch.maps + Int64(slot) * MATRIX_BYTES


def transition_address(scratch: Scratch, slot: Int32) -> Int64:
    """Where a pre-scan leaves F. There are no more pre-scan jobs than CTAs, and no handoffs until F is used up."""
    return handoff_address(scratch, slot)


def handoff_address(scratch: Scratch, cut: Int32) -> Int64:
    return scratch.handoffs + Int64(cut) * HANDOFF_BYTES


def handoff_flag(handoff: Int64) -> Int64:
    return handoff + MATRIX_BYTES


def segment_pass(split: Split, segment: Int32) -> Int32:
    return select(segment == 0, split.leading_pass, split.first_prescan + segment - 1)
