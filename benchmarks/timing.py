"""The three clocks. Each returns the median of its samples, in microseconds."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks.contenders import Call

_WARM_UP = 5
_SETTLING_SECONDS = 0.05  # Right after much memory is freed, any kernel that streams runs a tenth slower.
_HOST_CALLS_PER_REPEAT = 10


def capture(call: Call) -> Call:
    """Returns a call that replays `call` as a CUDA graph. The current stream must not be the default one."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        results = call()

    # The default argument keeps alive the tensors that only `call` holds, which the graph reads and writes.
    def replay(_captured: Call = call) -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay


def _time_on_gpu(call: Call, repeats: int, starts_idle: bool) -> float:
    # Several times the L2 cache, and long enough to clear that a replay is queued before the GPU gets to it.
    flush = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_WARM_UP + repeats)]
    torch.cuda.synchronize()
    time.sleep(_SETTLING_SECONDS)
    for start, end in spans:
        flush.zero_()
        if starts_idle:
            torch.cuda.synchronize()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in spans[_WARM_UP:])


def _time_on_host(call: Call, repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        # Short bursts never fill the launch queue, where a call would wait for the GPU.
        torch.cuda.synchronize()
        for _ in range(_HOST_CALLS_PER_REPEAT):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return 1e6 * statistics.median(seconds)


CLOCKS: dict[str, Callable[[Call, int], float]] = {
    "graph": functools.partial(_time_on_gpu, starts_idle=False),
    "eager": functools.partial(_time_on_gpu, starts_idle=True),
    "host": _time_on_host,
}
