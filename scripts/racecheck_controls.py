"""A kernel that plainly has no race, beside its twin, for docs/platforms.md.

racecheck reports a race in `after_arriving`, and none in `only_waiting`:

    compute-sanitizer --tool racecheck --report-api-errors no python -m scripts.racecheck_controls
"""

import cutlass
import torch
from cutlass import Constexpr, Int32, Int64, cute

from cula._device.barriers import NamedBarrier
from cula._device.memory import load, shared_start, store
from cula._device.ptx import WARP, WARPGROUP, block_index, thread_index, warp_index

THREADS = 4 * WARPGROUP
HALF = THREADS // 2
CTAS = 132
LAPS = 200


def own_result(out):
    return out + 4 * (block_index() * HALF + (thread_index() & (HALF - 1)))


def count_on(total):
    """In words of the warpgroup's own, with its barrier between every write and read."""
    barrier, words = NamedBarrier((warp_index() >> 2) - 1, WARPGROUP), shared_start(alignment=16)
    store(words + 4 * thread_index(), total + 1)
    barrier.sync()
    total = load(Int32, words + 4 * (thread_index() ^ 64))
    barrier.sync()
    return total


@cute.kernel
def only_waiting(out: Int64) -> None:
    if warp_index() >= 8:
        total = Int32(0)
        for _ in cutlass.range(LAPS, unroll=1):
            total = count_on(total)
        store(own_result(out), total)


@cute.kernel
def after_arriving(out: Int64) -> None:
    """Like a preparer: `only_waiting`, with arrivals at other barriers, which can only add order."""
    first = NamedBarrier(5, HALF + WARP)
    if warp_index() >= 8:
        total, pair = Int32(0), NamedBarrier((warp_index() >> 2) + 1, 2 * WARP)
        if warp_index() == 10:
            first.arrive()
        for _ in cutlass.range(LAPS, unroll=1):
            total = count_on(total)
            if warp_index() & 3 == 0:
                pair.arrive()
            if warp_index() & 3 == 1:
                pair.sync()
        store(own_result(out), total)
    else:
        first.sync()


@cute.jit
def launch(kernel: Constexpr, out: Int64) -> None:
    kernel(out).launch(grid=(CTAS, 1, 1), block=(THREADS, 1, 1), smem=4 * THREADS)


def main():
    for kernel in (only_waiting, after_arriving):
        out = torch.zeros(CTAS * HALF, dtype=torch.int32).cuda()
        launch(kernel, Int64(out.data_ptr()))
        if (out.cpu() != LAPS).any():
            raise SystemExit(f"{kernel.__name__}: a result is wrong")
        print(f"{kernel.__name__}: right", flush=True)


if __name__ == "__main__":
    main()
