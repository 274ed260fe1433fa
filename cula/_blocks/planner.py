"""Makes the plan from the sequences' lengths: which to split, and which CTA gets what.

Long sequences are split into segments if the cost model says so. All jobs are then laid end to end and cut into equal
shares (McNaughton's rule). No share is shorter than a job, so a job that is cut is begun first thing by one CTA and
finished last thing by the next, which finds its state waiting.

One team of threads runs this. Nothing depends on the team's size, so the tests run it on the CPU with one thread.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from cula._blocks.sequences import find_sequence
from cula._blocks.tables import (
    FROM_INITIAL,
    STRIPS,
    Cut,
    Span,
    Split,
    Summary,
    find_scratch,
    handoff_address,
    handoff_flag,
    read_entry,
    segment_pass,
    write_entry,
)
from cula._device.memory import store, zero_record
from cula._device.ptx import WARP, divide, divide_up, maximum, minimum, select
from cula._device.team import Team
from cula._plan.arguments import Batch, Schedule, Wide
from cula._plan.scratch import SHORTEST_SEGMENT, Scratch
from cula._plan.spec import CHUNK

_JOB_WORK = 2  # in chunks: loading and storing a state
_SHORTEST_PIECE = 2  # in chunks: a job is not cut closer to its ends


@dataclass(frozen=True)
class Costs:
    """A rule's cost model, in nanoseconds. Only the ratios matter."""

    alone: int
    """A chunk, while memory keeps up."""
    crowded: int
    """A chunk, with every SM busy."""
    prescan: int
    """A chunk, in all its sweeps."""
    merge_step: int
    """With few SMs merging. It takes as long again for each strip that every SM has."""
    split_setup: int

    @property
    def lead_eighths(self) -> int:
        """How much longer than the others a first segment may be, and take no longer than their pre-scans."""
        return max(round(8 * self.prescan / self.crowded), 8)


class _Tally(NamedTuple):
    """What some sequences add to the tables."""

    work: Wide
    spans: int
    prescans: int
    splits: int
    chains: int
    """The splits that have a middle segment, and so need a merge."""


def _add(a: _Tally, b: _Tally) -> _Tally:
    return _Tally(*(x + y for x, y in zip(a, b, strict=True)))


class _Division(NamedTuple):
    """Of a sequence: a first segment of `lead` chunks, then segments as long as the limit, but for the last."""

    segments: Int32
    lead: Int32
    """0 if there is one segment."""


_WHOLE = _Division(1, 0)


def _count_chunks(tokens: Int32) -> Int32:
    return divide_up(tokens, CHUNK)


def _divide_sequence(costs: Costs, schedule: Schedule, chunks: Int32, limit: Int32) -> _Division:
    forced = (schedule.force_split != 0) & (schedule.map_capacity > 0) & (chunks >= 2 * SHORTEST_SEGMENT)
    splits, longest_lead = forced | (chunks > limit), (costs.lead_eighths * limit) >> 3
    later = divide_up(maximum(chunks - longest_lead, 1), limit)
    lead = maximum(minimum(longest_lead, chunks >> 1), chunks - later * limit)
    return _Division(*select(splits, [1 + later, lead], [1, 0]))


@cute.jit
def _measure(batch: Batch, index: Int32) -> Int32:
    """A sequence's length, or -1 if it has neither tokens nor a state to write."""
    sequence = find_sequence(batch, index)
    idle = (sequence.length == 0) & ((sequence.slot < 0) | (batch.final.address == 0))
    return select(idle, -1, sequence.length)


def _tally(length: Int32, division: _Division = _WHOLE) -> _Tally:
    splits = Int32(division.segments > 1)
    spans = select(length < 0, 0, division.segments - splits)
    work = _count_chunks(length) - division.lead + _JOB_WORK * spans
    return _Tally(Int64(work), spans, Int32(division.segments - 1 - splits), splits, Int32(division.segments > 2))


def _fits(tally: _Tally, heads: Int32, schedule: Schedule) -> Boolean:
    prescans = Int64(tally.prescans) * heads
    return (prescans <= schedule.ctas) & (prescans + Int64(tally.splits) * heads <= schedule.map_capacity)


@cute.jit
def _choose_limit(
    team: Team, costs: Constexpr[Costs], batch: Batch, schedule: Schedule, longest: Int32, work: Int64
) -> Int32:
    """Returns the most chunks in a span. Each group of lanes prices one way to divide the longest sequence."""
    each_chunk = Float32(batch.heads) * costs.crowded / schedule.ctas
    crowded = Float32(work) * each_chunk
    unsplit = maximum(Float32(longest) * costs.alone, crowded)
    forced = schedule.force_split != 0
    most_parts = minimum(divide(longest, SHORTEST_SEGMENT), schedule.ctas + 1)
    best = Int64(1)  # a saving, with its number of parts in the low bits
    if forced | (unsplit > crowded + costs.split_setup):
        lanes = _count_lanes(team, batch.sequences, most_parts)
        for fewest_parts in cutlass.range(2, most_parts + 1, divide(Int32(team.size), lanes), unroll=1):
            parts = minimum(fewest_parts + divide(team.rank, lanes), most_parts)
            limit = _limit_for(costs, longest, parts)
            change = zero_record(_Tally)
            for index in cutlass.range(team.rank & (lanes - 1), batch.sequences, lanes, unroll=1):
                length = find_sequence(batch, index).length
                if forced | (_count_chunks(length) > limit):
                    tally = _tally(length, _divide_sequence(costs, schedule, _count_chunks(length), limit))
                    change = _add(change, tally._replace(work=tally.work - _tally(length).work))
            change = _Tally(*team.sum_lanes(list(change), lanes))
            waves = divide_up((change.prescans + change.splits) * batch.heads, schedule.ctas)
            first_round = Float32(waves) * limit * costs.prescan
            main_round = maximum(Float32(limit) * costs.alone, Float32(work + change.work) * each_chunk)
            crowding = Float32(change.chains * batch.heads * STRIPS) / schedule.ctas
            merge = (parts - 2) * costs.merge_step * (1 + crowding)
            time = costs.split_setup + first_round + merge + main_round
            saving = unsplit + select(forced, unsplit + 2 * costs.split_setup, 0.0) - time
            if _fits(change, batch.heads, schedule) & (saving >= 1):
                best = maximum(best, (Int64(saving) << 10) + parts)
    chosen = Int32(team.max(best) & 1023)
    return select(chosen > 1, _limit_for(costs, longest, chosen), longest)


@cute.jit
def _count_lanes(team: Team, sequences: Int32, ways: Int32) -> Int32:
    """How many lanes share the sequences for one price: as many as still leave every way a group of its own."""
    lanes = Int32(1)
    while (lanes < minimum(sequences, WARP)) & (2 * lanes * maximum(ways, 1) <= team.size):
        lanes *= 2
    return lanes


def _limit_for(costs: Costs, chunks: Int32, segments: Int32) -> Int32:
    return divide_up(8 * chunks, 8 * (segments - 1) + costs.lead_eighths)


@cute.jit
def _write_segment(scratch: Scratch, split: Split, length: Int32, lead: Int32, segment: Int32) -> None:
    """Lists one segment for the rounds that take it."""
    begin = select(segment == 0, 0, lead + (segment - 1) * split.chunks) * CHUNK
    end = begin + minimum(select(segment == 0, lead, split.chunks) * CHUNK, length - begin)
    work_before = split.work_before + Int64(segment - 1) * (split.chunks + _JOB_WORK)
    source = select(segment == 0, FROM_INITIAL, segment_pass(split, segment - 1))
    span = Span(work_before, split.sequence, begin, end, source)
    if segment < split.segments - 1:
        write_entry(scratch.passes, segment_pass(split, segment), span)
    if segment > 0:
        write_entry(scratch.spans, split.first_span + segment - 1, span)


@cute.jit
def _find_cut(scratch: Scratch, heads: Int32, spans: Int32, position: Int64) -> Cut:
    """The job and chunk that lie `position` units of work into the line of all jobs."""
    low, high = Int32(0), spans
    while high - low > 1:
        middle = (low + high) >> 1
        reached = read_entry(Span, scratch.spans, middle).work_before * heads <= position
        low, high = select(reached, middle, low), select(reached, high, middle)
    span = read_entry(Span, scratch.spans, low)
    chunks = _count_chunks(span.end - span.begin)
    into_span = position - span.work_before * heads
    head = divide(into_span, chunks + _JOB_WORK)
    chunk = Int32(into_span - head * (chunks + _JOB_WORK)) - _JOB_WORK // 2
    near_start = chunk < _SHORTEST_PIECE
    near_end = (chunk >= _SHORTEST_PIECE) & (chunk > chunks - _SHORTEST_PIECE)
    return Cut(low * heads + Int32(head) + Int32(near_end), select(near_start | near_end, 0, chunk))


@cute.jit
def make_plan(team: Team, costs: Constexpr[Costs], batch: Batch, schedule: Schedule) -> None:
    scratch = find_scratch(batch, schedule)
    each = divide_up(batch.sequences, team.size)
    first, last = team.rank * each, minimum((team.rank + 1) * each, batch.sequences)

    longest, work = Int32(1), Int64(0)
    for index in cutlass.range(first, last, unroll=1):
        length = _measure(batch, index)
        longest = maximum(longest, _count_chunks(length))
        work += _tally(length).work
    longest = team.max(longest)
    limit = longest
    if schedule.map_capacity > 0:
        limit = _choose_limit(team, costs, batch, schedule, longest, team.sum([work])[1][0])

    own = zero_record(_Tally)
    for index in cutlass.range(first, last, unroll=1):
        length = _measure(batch, index)
        own = _add(own, _tally(length, _divide_sequence(costs, schedule, _count_chunks(length), limit)))
    before, total = map(_Tally._make, team.sum(list(own)))
    # Only overlapping sequences, from offsets that fall, can need more maps than the host allowed for.
    if not _fits(total, batch.heads, schedule):
        last, total = first, zero_record(_Tally)

    for index in cutlass.range(first, last, unroll=1):
        length = _measure(batch, index)
        division = _divide_sequence(costs, schedule, _count_chunks(length), limit)
        if division.segments > 1:
            passes = before.prescans, total.prescans + before.splits
            split = Split(before.work, index, division.segments, limit, before.spans, *passes)
            entry = select(division.segments > 2, before.chains, total.chains + before.splits - before.chains)
            write_entry(scratch.splits, entry, split)
        elif length >= 0:
            write_entry(scratch.spans, before.spans, Span(before.work, index, 0, length, FROM_INITIAL))
        before = _add(before, _tally(length, division))
    team.sync()

    most_segments = _divide_sequence(costs, schedule, longest, limit).segments
    for item in cutlass.range(team.rank, total.splits * most_segments, team.size, unroll=1):
        number = divide(item, most_segments)
        listed, segment = read_entry(Split, scratch.splits, number), item - number * most_segments
        if segment < listed.segments:
            tokens = find_sequence(batch, listed.sequence).length
            lead = _divide_sequence(costs, schedule, _count_chunks(tokens), limit).lead
            _write_segment(scratch, listed, tokens, lead, segment)
    team.sync()

    jobs = total.spans * batch.heads
    levelled = jobs > schedule.ctas
    if levelled:
        line = total.work * batch.heads
        share = maximum(divide_up(line, schedule.ctas), Int64(limit + _JOB_WORK))
        for rank in cutlass.range(team.rank, schedule.ctas + 1, team.size, unroll=1):
            cut = Cut(jobs, Int32(0))
            if rank * share < line:
                cut = _find_cut(scratch, batch.heads, total.spans, rank * share)
                store(handoff_flag(handoff_address(scratch, rank)), Int32(0))
            write_entry(scratch.cuts, rank, cut)
    if team.rank == 0:
        prescans, leads, chains = (count * batch.heads for count in (total.prescans, total.splits, total.chains))
        write_entry(scratch.summary, 0, Summary(0, 0, 0, prescans, leads, chains, jobs, Int32(levelled)))
