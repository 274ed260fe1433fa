"""When asynchronous work takes effect: at once, or as late as the program's waits allow. An effect takes its actor."""

from tests.emulator.program import translates
from tests.emulator.synchronisation import signal
from tests.emulator.warp import lanes_of
from tests.kernels.contracts.barriers import ContractError, Copy


def _naming_its_origin(warp, effect):
    position = warp.position

    def run():
        try:
            effect()
        except ContractError as error:
            raise ContractError(f"{error}\nin the effect of {warp.describe(position)}") from None

    return run


def start_counted(warp, lane, space, barrier, size, effect, needs_fence=True):
    """Starts work that ends by counting `size` bytes on an mbarrier."""
    clock, position = warp.clocks.publish([lane]), warp.position

    def land():
        phase = signal(
            warp, space, Copy(barrier, size), warp.clocks.delegate(clock, barrier, 0, position, False), clock
        )
        effect(warp.clocks.delegate(clock, barrier, phase + 1, position, needs_fence))

    if warp.cta.grid.is_late():
        warp.cta.grid.late.append(_naming_its_origin(warp, land))
    else:
        land()


def start_grouped(warp, lanes, kind, effect, results=()):
    """Starts work that belongs to the next group that the warp commits."""
    groups = warp.groups[kind]
    number, clock = groups.committed + 1, warp.clocks.publish(lanes)
    actor = warp.clocks.delegate(clock, (warp.clocks.warp, kind), number, warp.position, True)
    groups.issuers |= warp.active
    groups.unawaited = number, warp.program.code[warp.position].text
    if groups.late or warp.cta.grid.is_late():
        groups.defer(number, _naming_its_origin(warp, lambda: effect(actor)))
        groups.results |= dict.fromkeys(results, number)
    else:
        effect(actor)


@translates(r"(?P<kind>wgmma|cp\.async\.bulk)\.commit_group(?:\.sync\.aligned)?")
def commit(*, kind):
    def step(warp, lanes):
        warp.groups[kind].committed += 1

    return step


@translates(r"(?P<kind>wgmma|cp\.async\.bulk)\.wait_group(?:\.read|\.sync\.aligned)?")
def wait(newest, kind):
    def step(warp, lanes):
        yield
        groups = warp.groups[kind]
        if not (issuers := warp.active & groups.issuers):  # A thread waits only for its own work.
            return
        last = groups.committed - warp.uniform(newest, lanes)
        groups.finish(last)
        warp.clocks.see_finished(lanes_of(issuers), (warp.clocks.warp, kind), last)

    return step
