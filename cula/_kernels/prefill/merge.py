"""The merge: S <- S F + B through the segments of each split job, which gives every segment its true start.

Rows of S are independent, so a job is merged in bands of them. The state's warps of the main round do that while their
ring fills. They claim a band at a time, so none is left to a CTA that has yet to start.
"""

from dataclasses import dataclass

from cutlass import Constexpr, Int32, cute

from cula._blocks.state_io import STATE_WARPS, read_scratch, write_scratch
from cula._blocks.tables import (
    STRIPS,
    Split,
    Summary,
    counter_address,
    map_address,
    read_entry,
    segment_pass,
    size_bands,
)
from cula._device.barriers import await_flag, fence_async_proxy, raise_flag, take_ticket
from cula._device.memory import load, store
from cula._device.mma import Fragment
from cula._device.ptx import divide
from cula._kernels.prefill.context import Context
from cula._kernels.prefill.meetings import STATE_CREW
from cula._plan.scratch import Scratch


@dataclass(frozen=True)
class Band:
    """Strips of one split job. A segment's matrix is its B, until the merge replaces that with the state after it."""

    scratch: Scratch
    heads: Int32
    split: Split
    head: Int32
    first_strip: Int32
    strips: Int32
    warp: Int32
    """Each takes 16 columns."""

    def slot(self, segment: Int32) -> Int32:
        return segment_pass(self.split, segment) * self.heads + self.head

    def load(self, segment: Int32, strip: Int32) -> Fragment:
        """The warp's 16 x 16 block."""
        return read_scratch(map_address(self.scratch, self.slot(segment)), self.first_strip + strip, 16 * self.warp, 16)

    def store(self, segment: Int32, strip: Int32, state: Fragment) -> None:
        write_scratch(map_address(self.scratch, self.slot(segment)), self.first_strip + strip, state, 16 * self.warp)


@cute.jit
def merge(context: Constexpr[Context], warp: Int32) -> None:
    """Returns when every band is claimed, and the ring's borrowed tiles are free for TMA."""
    scratch, heads = context.scratch, context.batch.heads
    summary = read_entry(Summary, scratch.summary)
    bands, strips = size_bands(summary, context.schedule.ctas)
    claimed = _claim_band(context, warp)
    while claimed < bands:
        job = divide(claimed * strips, STRIPS)
        number = divide(job, heads)
        split = read_entry(Split, scratch.splits, number)
        await_finished(context, warp, summary.prescans + summary.leads)
        STATE_CREW.sync()
        band = Band(scratch, heads, split, job - number * heads, claimed * strips & (STRIPS - 1), strips, warp)
        context.rule.merge_band(context, band)
        report_finished(context)
        claimed = _claim_band(context, warp)
    fence_async_proxy()


@cute.jit
def _claim_band(context: Constexpr[Context], warp: Int32) -> Int32:
    if warp == 0:
        store(context.ring.claim, take_ticket(counter_address(context.scratch, "next_band")))
    STATE_CREW.sync()
    return cute.arch.make_warp_uniform(load(Int32, context.ring.claim))


def report_finished(context: Context) -> None:
    """Each of the state's warps calls it when it has stored its part of a pass or of a band."""
    raise_flag(counter_address(context.scratch, "finished"))


@cute.jit
def await_finished(context: Constexpr[Context], warp: Int32, count: Int32) -> None:
    """Only one of the state's warps waits, so they must meet next."""
    if warp == 0:
        await_flag(counter_address(context.scratch, "finished"), count * STATE_WARPS)
