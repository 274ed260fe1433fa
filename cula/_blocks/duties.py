"""What a CTA of the chunk kernel does, by its ticket.

Tickets go out in the order of `Duty`, and a CTA waits only for lower ones and for bands that are claimed. Their holders
are running or done, so the kernel finishes on any number of free SMs.
"""

import enum
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from cula._blocks.sequences import find_sequence
from cula._blocks.tables import Cut, Summary, counter_address, find_scratch, read_entry, size_bands
from cula._device.barriers import take_ticket
from cula._device.memory import zero_record
from cula._device.ptx import WARP, block_index, lane_index, minimum, select, wait_for_previous_kernel
from cula._plan.arguments import Batch, Schedule
from cula._plan.scratch import SHORTEST_WORTH_SPLITTING


class Duty(enum.IntEnum):
    PRESCAN = 0
    LEAD = 1  # the first segment of a split job
    MAIN = 2
    NONE = 3


class Share(NamedTuple):
    duty: int
    rank: int
    """Among the passes, or the CTAs of the main round."""
    awaited: int
    """How many passes and bands must be finished before this CTA loads a state."""
    planned: int
    """Otherwise a span is a sequence."""
    first: Cut
    last: Cut


@cute.jit
def await_plan(batch: Batch, schedule: Schedule) -> Schedule:
    """Returns the schedule, without its scratch if a host that knew the lengths would have given it none.

    Call it from whole warps. The planner starts after all earlier work has ended, so the tensors are ready meanwhile.
    """
    ignored = Boolean(False)
    if (schedule.scratch != 0) & (schedule.force_split == 0) & (batch.sequences * batch.heads <= schedule.ctas):
        long = Boolean(False)
        for index in cutlass.range(lane_index(), batch.sequences, WARP, unroll=1):
            long |= find_sequence(batch, index).length >= SHORTEST_WORTH_SPLITTING
        ignored = ~cute.arch.vote_any_sync(long)
    # One CTA that has no job waits regardless, so that the call does not end before the planner does.
    if ~ignored | (block_index() == schedule.ctas):
        wait_for_previous_kernel()
    return schedule._replace(scratch=select(ignored, 0, schedule.scratch))


@cute.jit
def read_summary(batch: Batch, schedule: Schedule) -> Summary:
    summary = zero_record(Summary)._replace(jobs=batch.sequences * batch.heads)
    if schedule.scratch != 0:
        summary = read_entry(Summary, find_scratch(batch, schedule).summary)
    return summary


@cute.jit
def take_share(batch: Batch, schedule: Schedule) -> Share:
    """Call it from one whole warp."""
    summary, ticket = read_summary(batch, schedule), block_index()
    if schedule.scratch != 0:
        # Taken before it is known to be needed, which saves a trip to memory. Where no CTA waits, the grid's own
        # order spreads the jobs better.
        taken = take_ticket(counter_address(find_scratch(batch, schedule), "next_ticket"))
        ticket = select((summary.leads | summary.levelled) != 0, taken, ticket)
    return find_share(batch, schedule, summary, ticket)


@cute.jit
def find_share(batch: Batch, schedule: Schedule, summary: Summary, ticket: Int32) -> Share:
    passes = summary.prescans + summary.leads
    duty = sum(Int32(ticket >= end) for end in (summary.prescans, passes, passes + schedule.ctas))
    rank, awaited, jobs = ticket, Int32(0), passes
    if duty == Duty.MAIN.value:
        rank, awaited, jobs = ticket - passes, passes + size_bands(summary, schedule.ctas)[0], summary.jobs
    first, last = Cut(rank, Int32(0)), Cut(minimum(rank + 1, jobs), Int32(0))
    if (duty == Duty.MAIN.value) & (summary.levelled != 0):
        cuts = find_scratch(batch, schedule).cuts
        first, last = read_entry(Cut, cuts, rank), read_entry(Cut, cuts, rank + 1)
    return Share(duty, rank, awaited, Int32(schedule.scratch != 0), first, last)
