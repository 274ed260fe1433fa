"""The merge: S <- S F + B through the segments of each split job, which gives every segment its true start.

Rows of S are independent, so a CTA takes a strip of 16, and each of its warps 16 columns of that.
"""

from dataclasses import dataclass

from cutlass import Constexpr, Int32, cute

from cula._blocks.state_io import read_scratch, write_scratch
from cula._blocks.tables import STRIPS, Split, Summary, finished_counter, map_address, read_entry, segment_pass
from cula._device.barriers import await_flag, fence_async_proxy, raise_flag
from cula._device.mma import Fragment
from cula._device.ptx import WARP, divide, thread_index, warp_index
from cula._kernels.prefill.context import Context
from cula._plan.scratch import Scratch

STRIP_THREADS = STRIPS * WARP


def own_block() -> Int32:
    return (thread_index() >> 5) & (STRIPS - 1)


@dataclass(frozen=True)
class Strip:
    """Of one split job. Each segment's matrix is its B, until the merge replaces that with the state after it."""

    scratch: Scratch
    heads: Int32
    split: Split
    head: Int32
    index: Int32

    def slot(self, segment: Int32) -> Int32:
        return segment_pass(self.split, segment) * self.heads + self.head

    def load(self, segment: Int32) -> Fragment:
        """The warp's 16 x 16 block."""
        return read_scratch(map_address(self.scratch, self.slot(segment)), self.index, 16 * own_block(), 16)

    def store(self, segment: Int32, state: Fragment) -> None:
        write_scratch(map_address(self.scratch, self.slot(segment)), self.index, state, 16 * own_block())


@cute.jit
def merge(context: Constexpr[Context]) -> None:
    """Call it from the whole CTA, before its ring is in use."""
    scratch, heads, share = context.scratch, context.batch.heads, context.ring.read_share()
    strips = read_entry(Summary, scratch.summary).leads * STRIPS
    if warp_index() == 0:
        await_flag(finished_counter(scratch), share.awaited)
    cute.arch.sync_threads()
    for item in range(share.rank, strips, context.schedule.ctas):
        job = divide(item, STRIPS)
        number = divide(job, heads)
        split = read_entry(Split, scratch.splits, number)
        if split.segments > 2:
            strip = Strip(scratch, heads, split, job - number * heads, item & (STRIPS - 1))
            context.rule.merge_strip(strip, context.recurrence)
    fence_async_proxy()
    cute.arch.sync_threads()
    if warp_index() == 1:  # The first is about to take a ticket.
        raise_flag(finished_counter(scratch))
