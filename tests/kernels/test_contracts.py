"""Every pipeline keeps its contracts, and the check sees each kind of fault that is planted in one."""

import dataclasses
import re

import pytest
from torch.utils._pytree import tree_leaves

from cula._blocks.tables import FROM_INITIAL, Span, Split, Summary
from cula._device.memory import make_record
from cula._plan.arguments import PREFILL_ADDRESSES, Batch, Operands, Recurrence, Schedule
from cula._plan.backward import BACKWARD_ADDRESSES, GROUP, BackwardLayouts
from cula._plan.scratch import lay_out
from cula._plan.spec import CHUNK
from tests.kernels.compiled import SPECS, for_each_backward_spec, for_each_prefill_spec, inspect
from tests.kernels.contracts import ContractError, check_pipeline
from tests.kernels.contracts.barriers import Arrive, Copy, Expect, Init, Meet, Wait, check_events

LOAD = r"cp\.async\.bulk\.tensor\S*complete_tx"
SCRATCH = lay_out(1 << 20, sequences=1, ctas=1, map_capacity=3)

# The plans that give CTA 0 each duty. A merge comes before its main round.
SUMMARIES = {
    "main": Summary(0, 0, 0, prescans=0, leads=0, chains=0, jobs=1, levelled=0),
    "prescan": Summary(0, 0, 0, prescans=2, leads=1, chains=1, jobs=1, levelled=0),
    "merge": Summary(3, 0, 0, prescans=2, leads=1, chains=1, jobs=1, levelled=0),
}


def one_sequence(tokens):
    """The host arguments of a call with one head."""
    operands, batch, recurrence = (make_record(kind, lambda scalar: 0) for kind in (Operands, Batch, Recurrence))
    batch = batch._replace(tokens=tokens, sequences=1, heads=1)
    layouts = (operands, batch, recurrence._replace(heads_per_key=1), Schedule(0, 1, 3, force_split=1))
    stream_and_addresses = [0, SCRATCH.handoffs] + [0] * (PREFILL_ADDRESSES - 1)
    return tree_leaves(layouts) + stream_and_addresses


def write_plan(tokens, duty):
    """The first pass and the first span are the whole sequence."""
    span = (0, *Span(0, 0, 0, tokens, FROM_INITIAL))  # The first field of both is two words.
    split = (0, *Split(0, 0, 4, 1, 0, 0, 2))
    tables = {SCRATCH.summary: SUMMARIES[duty], SCRATCH.passes: span, SCRATCH.spans: span, SCRATCH.splits: split}
    return {table + 4 * index: word % 2**32 for table, words in tables.items() for index, word in enumerate(words)}


def check_chunks(inspection, tokens, duty="main", guess=False):
    """Returns the barriers."""
    (launch,) = (launch for launch in inspection.launches if "chunk_kernel" in launch.entry)
    return check_pipeline(inspection, launch, one_sequence(tokens), guess, write_plan(tokens, duty))


def count_stages(inspection, duty="main"):
    """The barriers that a sequence longer than any ring loads through."""
    return sum(bool(barrier.loading_phases) for barrier in check_chunks(inspection, 16 * CHUNK, duty).values())


for_each_pipeline = pytest.mark.parametrize("duty", ["main", "prescan"])


@for_each_pipeline
@for_each_prefill_spec
def test_contracts_hold_for_every_chunk_count(spec, duty):
    inspection = inspect(spec)
    stages = count_stages(inspection, duty)
    assert stages >= 2
    for chunks in range(2 * stages + 2):
        check_chunks(inspection, max(chunks * CHUNK - chunks % 3, 0), duty, guess=chunks % 2 == 1)


@for_each_prefill_spec
def test_contracts_hold_in_a_cta_that_merges_first(spec):
    assert count_stages(inspect(spec), "merge") >= 2


@pytest.mark.parametrize("kernel", ["sweep_kernel", "group_kernel"])
@for_each_backward_spec
def test_the_backwards_contracts_hold_for_every_chunk_count(spec, kernel):
    inspection = inspect(spec)
    (launch,) = (launch for launch in inspection.launches if kernel in launch.entry)
    for chunks in range(1, GROUP // CHUNK + 1):
        layouts = make_record(BackwardLayouts, lambda scalar: 0)
        batch = layouts.batch._replace(tokens=chunks * CHUNK - chunks % 3, sequences=1, heads=1)
        layouts = layouts._replace(batch=batch, recurrence=layouts.recurrence._replace(heads_per_key=1))
        arguments = tree_leaves(layouts) + [0] * (1 + BACKWARD_ADDRESSES)
        barriers = check_pipeline(inspection, launch, arguments, guess=chunks % 2 == 1)
        assert sum(len(barrier.loading_phases) for barrier in barriers.values()) == chunks


def change_number(pattern, change):
    return pattern + r"(\d+)", lambda match: match[0][: match.start(1) - match.start()] + str(change(int(match[1])))


INIT = r"mbarrier\.init\S* \[[^\]]*\], "
EXPECT = r"mbarrier\.\S*expect_tx[^;]*\], "
FAULTS = {
    "a dropped load": (rf"({LOAD}[^;]*;)(.*?){LOAD}[^;]*;", r"\1\2", "copies bring"),
    "a load with no barrier": (rf"({LOAD}[^;]*\}}\], )\[[^\]]*\]", r"\1[0]", "no barrier is initialised"),
    "too many bytes": (*change_number(EXPECT, lambda size: size + 16), "copies bring"),
    "too few bytes": (*change_number(EXPECT, lambda size: size // 2), "copies bring"),
    "an arrival too many": (*change_number(INIT, lambda count: count + 32), "arrivals in phase"),
    "half the arrivals": (*change_number(INIT, lambda count: max(count // 2, 1)), "arrivals|race"),
    "an arrival from one lane": (
        r"(mbarrier\.arrive[^;]*;)",
        r"{ .reg .pred p; elect.sync _|p, -1; @p \1 }",
        "arrivals",
    ),
    "a parity that never flips": (r"(mbarrier\.try_wait[^;]*?\], )[^,;]+", r"\g<1>0", "deadlock|race|any wait"),
    "a warp too many at a named barrier": (*change_number(r"bar\.sync [^,;]+, ", lambda n: n + 32), "named"),
    "too many registers": (*change_number(r"setmaxnreg\.inc\S*\s+", lambda n: n + 64), "SetRegisters"),
}


@for_each_pipeline
@pytest.mark.parametrize(("pattern", "replacement", "complaint"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_found(pattern, replacement, complaint, duty):
    sound = inspect(SPECS[0])
    ptx, planted = re.subn(pattern, replacement, sound.ptx, flags=re.DOTALL)
    assert planted
    with pytest.raises(ContractError, match=complaint):
        count_stages(dataclasses.replace(sound, ptx=ptx), duty)


def test_too_little_shared_memory_is_found():
    sound = inspect(SPECS[0])
    smaller = [dataclasses.replace(x, dynamic_shared_bytes=x.dynamic_shared_bytes - 128) for x in sound.launches]
    with pytest.raises(ContractError, match="past the launch's shared memory"):
        count_stages(dataclasses.replace(sound, launches=smaller))


def check_two_warps(first, second):
    """Both start once the first has set up a barrier of one arrival at address 0."""
    start = Meet(0, 64, waits=True)
    return check_events([[Init(0, 1), start, *first], [start, *second]], registers=32)


def test_a_wait_that_may_miss_its_phase_is_a_race():
    producer = [Arrive(0, 1), Wait(0, 0), Arrive(0, 1), Wait(0, 1), Arrive(0, 1)]
    assert check_two_warps(producer, [])[0].phase == 3
    with pytest.raises(ContractError, match="race"):
        check_two_warps(producer, [Wait(0, 0)])


def test_a_copy_that_nobody_waits_for_is_found():
    producer = [Expect(0, 4096), Copy(0, 4096), Arrive(0, 1)]
    assert check_two_warps(producer, [Wait(0, 0)])[0].phase == 1
    with pytest.raises(ContractError, match="no warp waits"):
        check_two_warps(producer, [])
