"""Turns a CTA's share of the plan into a stream of chunks.

A share's jobs are walked last to first, so that a job which the next CTA finishes is begun at once, and a job which
the previous CTA began is finished last. Chunks end at multiples of 32 tokens of their sequence and at checkpoints, so
a sequence's bits do not depend on where the shares are cut. A pre-scan walks its job `sweeps` times; elsewhere that
number is 0.
"""

from typing import NamedTuple

from cutlass import Constexpr, Int32, Int64, const_expr, cute

from cula._blocks.duties import Duty, Share
from cula._blocks.sequences import Port, find_sequence, initial_port, make_port, select_port, state_port
from cula._blocks.tables import FROM_INITIAL, Span, find_scratch, handoff_address, map_address, read_entry
from cula._device.memory import load_integer
from cula._device.ptx import divide, maximum, minimum, select
from cula._plan.arguments import Batch, Schedule, StateKind
from cula._plan.scratch import Scratch
from cula._plan.spec import CHUNK

END = -1  # the `rows` of every chunk after the last
_SPENT = -2  # those of a cursor between two runs


class Run(NamedTuple):
    """Tokens of one head, with the state that is loaded before them and the one stored after. A chunk is a run."""

    source: Port
    sink: Port
    batch: int
    token: int
    head: int
    rows: int
    padding: int
    """Whether the tokens count as zeros."""


class Cursor(NamedTuple):
    rest: Run
    position: int
    """Of `rest`, in its sequence."""
    job: int
    checkpoint: int
    """The next one to look at, or in a pre-scan the next sweep. 0 if the job ends with `rest`."""


def start_walk(share: Share) -> Cursor:
    return _without_run(_SPENT, share.last.job + Int32(share.last.chunk > 0))


def first_head(share: Share, heads: Int32) -> Int32:
    """That of the first chunk, if there is one, and some head if not."""
    job = maximum(start_walk(share).job - 1, 0)
    return job - divide(job, heads) * heads


def _without_run(rows: int, job: Int32) -> Cursor:
    zero, nothing = Int32(0), make_port(StateKind.NONE)
    return Cursor(Run(nothing, nothing, zero, zero, zero, Int32(rows), zero), zero, job, zero)


@cute.jit
def reach_chunk(batch: Batch, schedule: Schedule, share: Share, cursor: Cursor, sweeps: Constexpr[int]) -> Cursor:
    """Opens the next run if the cursor's is used up. Only then can it be peeked at."""
    if cursor.rest.rows == _SPENT:
        job = cursor.job - Int32(cursor.checkpoint == 0)
        cursor = _open_run(batch, schedule, share, job, cursor.position, cursor.checkpoint, sweeps)
    return cursor


def peek_chunk(cursor: Cursor) -> Run:
    rest = cursor.rest
    rows = minimum(rest.rows, CHUNK - (cursor.position & (CHUNK - 1)))
    sink = Port(rest.sink.address, select(rows == rest.rows, rest.sink.kind, StateKind.NONE.value))
    return rest._replace(rows=rows, sink=sink)


def skip_chunk(cursor: Cursor) -> Cursor:
    rest, rows = cursor.rest, peek_chunk(cursor).rows
    left = select(rest.rows > rows, rest.rows - rows, _SPENT)
    shorter = rest._replace(source=make_port(StateKind.NONE), token=rest.token + rows, rows=left)
    return cursor._replace(rest=shorter, position=cursor.position + rows)


@cute.jit
def _open_run(
    batch: Batch,
    schedule: Schedule,
    share: Share,
    job: Int32,
    position: Int32,
    checkpoint: Int32,
    sweeps: Constexpr[int],
) -> Cursor:
    """The run that starts `job`, or that goes on from `position` if `checkpoint` is above 0."""
    zero, nothing = Int32(0), make_port(StateKind.NONE)
    cursor = _without_run(END, job)
    if job >= share.first.job:
        scratch = find_scratch(batch, schedule)
        number = divide(job, batch.heads)
        head = job - number * batch.heads
        span = Span(Int64(0), number, zero, batch.tokens, Int32(FROM_INITIAL))
        if share.planned != 0:
            span = read_entry(Span, select(share.duty == Duty.MAIN.value, scratch.spans, scratch.passes), number)
        sequence = find_sequence(batch, span.sequence)
        begin, end = span.begin, minimum(span.end, sequence.length)

        if const_expr(sweeps):
            source, sink = make_port(StateKind.ZERO), _map_port(scratch, job)
            checkpoint = select(checkpoint + 1 < sweeps, checkpoint + 1, 0)
        else:
            source = _map_port(scratch, span.source * batch.heads + head)
            if span.source == FROM_INITIAL:
                source = initial_port(batch, span.sequence, sequence, head)
            sink = select_port(end == sequence.length, state_port(batch.final, sequence.slot, head), nothing)
            sink = select_port(share.duty == Duty.LEAD.value, _map_port(scratch, job), sink)
            if (job == share.first.job) & (share.first.chunk > 0):
                begin = span.begin + share.first.chunk * CHUNK
                source = Port(handoff_address(scratch, share.rank), Int32(StateKind.HANDOFF.value))
            if job == share.last.job:
                end = span.begin + share.last.chunk * CHUNK
                sink = Port(handoff_address(scratch, share.rank + 1), Int32(StateKind.HANDOFF.value))

            earliest = select(checkpoint > 0, position, begin + 1)
            begin = select(checkpoint > 0, position, begin)
            source = select_port(checkpoint > 0, nothing, source)
            if sequence.slot >= 0:
                checkpoint, end, sink = _stop_at_checkpoint(batch, span.sequence, head, checkpoint, earliest, end, sink)

        padding = Int32(sequence.slot < 0)
        rows = maximum(end - begin, 0)
        run = Run(source, sink, sequence.batch, sequence.start + begin, head, rows, padding)
        cursor = Cursor(run, begin, job, checkpoint)
    return cursor


def _map_port(scratch: Scratch, slot: Int32) -> Port:
    return make_port(StateKind.SCRATCH, map_address(scratch, slot))


@cute.jit
def _stop_at_checkpoint(
    batch: Batch, sequence: Int32, head: Int32, candidate: Int32, earliest: Int32, end: Int32, sink: Port
) -> tuple[Int32, Int32, Port]:
    """Ends a run at the first checkpoint from `candidate` on that lies in it, if there is one."""
    checkpoints = batch.checkpoints
    following = Int32(0)
    while (following == 0) & (candidate < checkpoints.per_sequence):
        offset = load_integer(checkpoints.offsets, Int64(sequence) * checkpoints.per_sequence + candidate)
        if (offset >= earliest) & (offset <= end):
            first = state_port(checkpoints.states, Int64(sequence), head)
            following, end = candidate + 1, Int32(offset)
            sink = Port(first.address + candidate * checkpoints.stride, first.kind)
        candidate += 1
    return following, end, sink
