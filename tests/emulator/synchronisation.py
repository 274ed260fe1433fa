"""Barriers and fences. The rules that they are held to are those of `tests.kernels.contracts.barriers`."""

import numpy as np

from cula._device.ptx import WARP
from tests.emulator.memory import RANK_SHIFT
from tests.emulator.program import Flow, translates
from tests.emulator.races import LANES
from tests.emulator.warp import ALL
from tests.kernels.contracts.barriers import Arrive, ContractError, Expect, Init, Meet, SetRegisters, Wait

_QUALIFIERS = r"(?:\.(?:relaxed|acquire|release|cta|cluster))*"
_BARRIER_SPACE = rf"{_QUALIFIERS}\.(?P<space>shared(?:::cta|::cluster)?){_QUALIFIERS}\.b64"


def signal(warp, space, event, actor, clock=None):
    """Applies an event that never waits to an mbarrier anywhere in the cluster, and returns its phase.

    As far as races go, initialising a barrier writes it, and any other use reads it.
    """
    cluster, memory, addresses = warp.cta.cluster, warp.cta.memory(space), np.array([event.barrier])
    if isinstance(event, Init):
        memory.write(actor, addresses, np.full((1, 1), 2**64 - 1, np.uint64))
    else:
        memory.read(actor, addresses, 8)
    rules = cluster.ctas[event.barrier >> RANK_SHIFT].rules
    phase = rules.phase(event.barrier)
    for _ in rules.apply(warp.index, event):
        raise AssertionError(f"{event} waits")
    if clock is not None:
        cluster.races.release(event.barrier, phase, clock)
    return phase


def _by_barrier(warp, space, place, lanes):
    """Each mbarrier that the lanes name, with those lanes and the first as an actor."""
    addresses = warp.address(space, place, lanes)
    for address in sorted(set(addresses.tolist())):
        group = LANES[lanes][addresses == address]
        yield address, ALL if len(group) == WARP else group, warp.actor(group[:1])


@translates(rf"mbarrier\.init{_BARRIER_SPACE}")
def initialize(place, count, *, space):
    def step(warp, lanes):
        for address, group, actor in _by_barrier(warp, space, place, lanes):
            signal(warp, space, Init(address, warp.uniform(count, group)), actor)

    return step


@translates(rf"mbarrier(?P<arrives>\.arrive)?(?P<expects>\.expect_tx)?{_BARRIER_SPACE}")
def arrive(*operands, arrives, expects, space):
    place, *amount = operands[1:] if arrives else operands

    def step(warp, lanes):
        for address, group, actor in _by_barrier(warp, space, place, lanes):
            amounts = warp.registers["u32"][amount[0] if amount else 0, group]
            if expects:
                signal(warp, space, Expect(address, int(amounts.sum())), actor)
            if arrives:
                count = int(amounts.sum()) if amount and not expects else len(amounts)
                signal(warp, space, Arrive(address, count), actor, warp.clocks.publish(group))
        yield

    return step


@translates(rf"mbarrier\.try_wait\.parity{_BARRIER_SPACE}", Flow.WAITS)
def wait(result, place, parity, *patience, space):
    def step(warp, lanes):
        yield
        for address, group, _ in _by_barrier(warp, space, place, lanes):
            phase = yield from warp.cta.rules.apply(warp.index, Wait(address, warp.uniform(parity, group) & 1))
            warp.clocks.acquire(group, address, phase)
        warp.registers["pred"][result, lanes] = True

    return step


@translates(r"bar\.warp\.sync", Flow.COLLECTIVE)
def meet_lanes(members):
    def step(warp, lanes):
        warp.require(warp.uniform(members, lanes))
        warp.clocks.learn(lanes, warp.clocks.publish(lanes))

    return step


@translates(
    r"bar(?:rier)?(?:\.cta)?\.(?P<action>sync|arrive|red\.(?:or|and|popc))(?:\.aligned)?(?:\.pred|\.u32)?",
    Flow.COLLECTIVE,
)
def meet_warps(*operands, action):
    result, *numbers, ballot = operands if action.startswith("red") else (None, *operands, None)

    def step(warp, lanes):
        warp.require()
        cta = warp.cta
        index, threads, *_ = *(warp.uniform(row, lanes) for row in numbers), cta.grid.warps * WARP
        if index > 15 or threads % WARP:
            raise ContractError(f"there is no barrier {index} of {threads} threads")
        event = Meet(index, threads, waits=action != "arrive")
        name, phase = (cta.rank, index), cta.rules.phase(event.barrier)
        waits_for_all = event.waits and threads == cta.grid.warps * WARP
        if waits_for_all and cta.waiting_places.setdefault((index, phase), warp.position) != warp.position:
            raise ContractError("the whole CTA waits for one barrier in two places, which synccheck refuses")
        cta.cluster.races.release(name, phase, warp.clocks.publish(lanes), cumulative=False)
        if result is not None:
            cta.votes.setdefault((index, phase), []).extend(warp.registers["pred"][ballot, lanes].tolist())
        yield from cta.rules.apply(warp.index, event)
        if event.waits:
            warp.clocks.acquire(lanes, name, phase)
        if result is not None:
            count = {"red.or": any, "red.and": all, "red.popc": sum}[action]
            warp.registers["u32"][result, lanes] = count(cta.votes[index, phase])
        yield

    return step


@translates(rf"barrier\.cluster\.(?P<action>arrive|wait){_QUALIFIERS}(?:\.aligned)?", Flow.COLLECTIVE)
def meet_ctas(*, action):
    def step(warp, lanes):
        warp.require()
        cluster, (phase, arrived) = warp.cta.cluster, divmod(warp.cluster_steps, 2)
        if arrived != (action == "wait"):
            raise ContractError("arrivals and waits at the cluster's barrier do not alternate")
        if arrived:
            yield lambda: all(other.cluster_steps > 2 * phase or not other.alive for other in cluster.warps)
            warp.clocks.acquire(lanes, "cluster", phase)
        else:
            cluster.races.release("cluster", phase, warp.clocks.publish(lanes))
        warp.cluster_steps += 1
        yield

    return step


@translates(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32", Flow.COLLECTIVE)
def set_registers(count):
    return lambda warp, lanes: warp.cta.rules.apply(warp.index, SetRegisters(warp.uniform(count, ALL)))


@translates(r"fence\.proxy\.async(?:\.shared::cta|\.shared::cluster)?")
def fence_proxy():
    return lambda warp, lanes: warp.clocks.fence_proxy(lanes)


@translates(r"griddepcontrol\.wait")
def wait_for_previous_kernel():
    def step(warp, lanes):
        warp.cta.too_early, warp.cta.grid.has_waited = False, True

    return step


@translates(r"(?:fence|membar)\..*|griddepcontrol\.launch_dependents|wgmma\.fence\.sync\.aligned")
def fence(*operands):
    """Every other access takes effect in the program's order here."""
    return lambda warp, lanes: None
