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

STRIPS = HEAD_SIZE // 16  # of a matrix's rows: each of the state's warps holds one
MOST_STRIPS = 4  # in a band, which is the rows of one job that a CTA merges together

FROM_INITIAL = -1  # Any other `source` of a span is the pass that leaves its starting state.


class Summary(NamedTuple):
    """Three counters that the chunk kernel's CTAs share, and how much there is of each kind of work."""

    next_ticket: int
    next_band: int
    finished: int
    """The warps that have stored their rows of a pass's matrix, and then also their columns of a band."""
    prescans: int
    leads: int
    """The passes are the pre-scans, and then the first segment of each split."""
    chains: int
    """The split jobs that need a merge. Their splits are listed first."""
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


def size_bands(summary: Summary, ctas: Int32) -> tuple[Int32, Int32]:
    """Returns their number, and the strips in each. Each loads all of every F, so they grow to fit the CTAs."""
    strips = summary.chains * STRIPS
    doublings = sum(Int32(strips >> done > ctas) for done in range(MOST_STRIPS.bit_length() - 1))
    return strips >> doublings, Int32(1) << doublings


def counter_address(scratch: Scratch, name: str) -> Int64:
    return scratch.summary + 4 * Summary._fields.index(name)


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
