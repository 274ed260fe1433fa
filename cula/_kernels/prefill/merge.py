"""The merge kernel: S <- S F + B through the segments of each split job, which gives every segment its true start.

Rows of S are independent, so a CTA takes a strip of 16, and each of its warps 16 columns of that.
"""

from dataclasses import dataclass

from cutlass import Constexpr, Int32, cute

from cula._blocks.state_io import read_scratch, write_scratch
from cula._blocks.tables import Split, Summary, find_scratch, map_address, read_entry, segment_pass
from cula._device.mma import Fragment
from cula._device.ptx import (
    WARP,
    block_index,
    divide,
    let_next_kernel_start,
    thread_index,
    wait_for_previous_kernel,
)
from cula._kernels.prefill.context import Rule
from cula._plan.arguments import Batch, Recurrence, Schedule
from cula._plan.scratch import Scratch
from cula._plan.spec import HEAD_SIZE

STRIPS = HEAD_SIZE // 16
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


@cute.kernel
def merge_kernel(rule: Constexpr[Rule], batch: Batch, recurrence: Recurrence, schedule: Schedule) -> None:
    let_next_kernel_start()
    wait_for_previous_kernel()
    scratch = find_scratch(batch, schedule)
    strips = read_entry(Summary, scratch.summary).splits * batch.heads * STRIPS
    for item in range(block_index(), strips, schedule.ctas):
        job = divide(item, STRIPS)
        number = divide(job, batch.heads)
        split = read_entry(Split, scratch.splits, number)
        if split.segments > 2:
            rule.merge_strip(
                Strip(scratch, batch.heads, split, job - number * batch.heads, item & (STRIPS - 1)), recurrence
            )
