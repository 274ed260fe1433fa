"""Runs the planner and the walk, the very code of the kernels, on the CPU."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from cutlass import Constexpr, Int32, Int64, cute

from cula._blocks.duties import Duty, Share, find_share, read_summary
from cula._blocks.planner import Costs, make_plan
from cula._blocks.tables import MOST_STRIPS, STRIPS, Split, Summary
from cula._blocks.walk import END, Run, peek_chunk, reach_chunk, skip_chunk, start_walk
from cula._device.memory import load_record, record_bytes, store_record, zero_record
from cula._kernels.prefill.kda.rule import kda_rule
from cula._kernels.prefill.lightning import lightning_rule
from cula._plan.arguments import Batch, Checkpoints, Numbers, Schedule, StateKind, States
from cula._plan.scratch import MATRIX_BYTES, RECORD_BYTES, lay_out, size_scratch
from cula._plan.spec import Gate, LightningSpec, Mma, PrefillSpec

KDA, *_ = RULES = [
    kda_rule(PrefillSpec("sm_90a", Mma.WARPGROUP, Gate.BOUNDED, False, 2)),
    kda_rule(PrefillSpec("sm_90a", Mma.WARP, Gate.BOUNDED, False, 2)),
    lightning_rule(LightningSpec("sm_90a", Mma.WARPGROUP)),
]

# States are never read here, so their addresses only need to tell them apart.
INITIAL, FINAL, CHECKPOINTS = (1 << 56) + np.arange(3) * (1 << 52)
_NO_NUMBERS = Numbers(0, 4)
_RUN = np.dtype(
    [("source", "i8"), ("source_kind", "i4"), ("sink", "i8"), ("sink_kind", "i4")]
    + [(name, "i4") for name in Run._fields[2:]],
    align=True,
)


@dataclass(frozen=True)
class OneThread:
    rank = 0
    size = 1

    def sync(self):
        pass

    def sum(self, values):
        return [type(value)(0) for value in values], values

    def sum_lanes(self, values, lanes):
        return values

    def max(self, value):
        return value


@cute.jit
def _plan(costs: Constexpr[Costs], batch: Batch, schedule: Schedule):
    make_plan(OneThread(), costs, batch, schedule)


@cute.jit
def _find_share(batch: Batch, schedule: Schedule, ticket: Int32, share_address: Int64):
    store_record(share_address, find_share(batch, schedule, read_summary(batch, schedule), ticket))


@cute.jit
def _walk(sweeps: Constexpr[int], batch: Batch, schedule: Schedule, share_address: Int64, log: Int64, room: Int32):
    share = load_record(Share, share_address)
    cursor = reach_chunk(batch, schedule, share, start_walk(share), sweeps)
    store_record(log, peek_chunk(cursor))
    while (cursor.rest.rows != END) & (room > 1):
        cursor = reach_chunk(batch, schedule, share, skip_chunk(cursor), sweeps)
        log, room = log + _RUN.itemsize, room - 1
        store_record(log, peek_chunk(cursor))


@functools.cache
def _build(function, constants, *scalar_types):
    records = [zero_record(kind) for kind in (Batch, Schedule)]
    scalars = [kind(0) for kind in scalar_types]
    return cute.compile(function, *constants, *records, *scalars, options="--enable-tvm-ffi --gpu-arch sm_90a")


def _compile(rule):
    assert record_bytes(Run) <= _RUN.itemsize
    walks = [_build(_walk, (sweeps,), Int64, Int64, Int32) for sweeps in (len(rule.sweeps), 0)]
    return _build(_plan, (rule.costs,)), _build(_find_share, (), Int32, Int64), *walks


class Walks(NamedTuple):
    """The chunks of each CTA that pre-scans, that runs a first segment, and of the main round."""

    prescan: list
    leading: list
    main: list
    scratch: object


def plan_and_walk(
    offsets, heads, *, ctas=132, split=None, tokens=None, in_place=False, slots=None, checkpoints=None, rule=KDA
):
    plan, find, walk_prescan, walk_main = _compile(rule)
    offsets = np.array(offsets, np.int64)
    tokens = int(offsets[-1]) if tokens is None else tokens
    sequences = len(offsets) - 1
    slots, checkpoints = (None if x is None else np.array(x, np.int64) for x in (slots, checkpoints))
    count = 0 if checkpoints is None else checkpoints.shape[1]

    def numbers(array):
        return _NO_NUMBERS if array is None else Numbers(array.ctypes.data, 8)

    def states(address, per_slot=1):
        return States(int(address), per_slot * heads * MATRIX_BYTES, StateKind.FP32.value)

    saved = Checkpoints(numbers(checkpoints), count, states(CHECKPOINTS, count), heads * MATRIX_BYTES)
    ends = states(INITIAL), states(INITIAL if in_place else FINAL)
    batch = Batch(tokens, sequences, heads, numbers(offsets), *ends, 0, numbers(slots), sequences, -1, saved)
    size, map_capacity = size_scratch(tokens, sequences, heads, True, split, ctas)
    guard = 4096
    memory = np.empty(size + guard, np.uint8)
    scratch = lay_out(memory.ctypes.data, sequences, ctas, map_capacity)
    memory[scratch.summary - scratch.handoffs :] = 0xAB
    schedule = Schedule(memory.ctypes.data if size else 0, ctas, map_capacity, split is True)
    if size:
        plan(batch, schedule)
    assert (memory[size:] == 0xAB).all() or not size, "the plan overran its scratch"

    log, share = np.empty(1 << 17, _RUN), np.empty(record_bytes(Share) // 4, np.int32)

    def chunks_of(walk):
        walk(batch, schedule, share.ctypes.data, log.ctypes.data, len(log))
        end = next(start + hit[0] for start in range(0, len(log), 512) if len(hit := _ends(log[start : start + 512])))
        return log[:end].copy()

    walks, waits = {duty: [] for duty in Duty}, set()
    for ticket in range(map_capacity + ctas):
        find(batch, schedule, ticket, share.ctypes.data)
        duty, _, awaited, *_ = share.tolist()
        if duty == Duty.MAIN:
            waits.add(awaited - len(walks[Duty.PRESCAN]) - len(walks[Duty.LEAD]))
        walk = {Duty.PRESCAN: walk_prescan, Duty.LEAD: walk_main, Duty.MAIN: walk_main}.get(duty)
        walks[duty].append(walk and chunks_of(walk))
    assert len(walks[Duty.PRESCAN]) <= ctas, "each needs a handoff's room for its F"
    (bands,) = waits  # All of the main round waits for those, and for the passes, whose tickets are lower.
    if size:
        tables = memory[scratch.summary - scratch.handoffs :].view(np.int32)
        _check_chains(tables, (scratch.splits - scratch.summary) // 4, heads, bands)
    assert len(walks[Duty.MAIN]) == ctas, "the grid must reach the last ticket"
    return Walks(walks[Duty.PRESCAN], walks[Duty.LEAD], walks[Duty.MAIN], scratch)


def _check_chains(tables, first_split, heads, bands):
    summary, entry = Summary(*tables[: len(Summary._fields)]), RECORD_BYTES // 4
    segments = tables[first_split + 1 + Split._fields.index("segments") :: entry][: summary.leads // heads]
    chains = summary.chains // heads
    assert (segments[:chains] > 2).all() and (segments[chains:] == 2).all(), "splits that need a merge come first"
    assert summary.chains * STRIPS in (bands, 2 * bands, MOST_STRIPS * bands), "the bands must tile those jobs"


def _ends(chunks):
    return np.flatnonzero(chunks["rows"] == END)
