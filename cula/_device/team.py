"""Sums and maxima over the threads of a CTA."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from cula._device.memory import load, store
from cula._device.ptx import WARP, lane_index, maximum, select, thread_index

TEAM_THREADS = 256
_WARPS = TEAM_THREADS // WARP
TEAM_SHARED_BYTES = 8 * _WARPS


@dataclass(frozen=True)
class Team:
    """All threads must make the same calls. `sum` and `max` take values of at least 0, and return Int64."""

    shared: Int32
    size = TEAM_THREADS

    @property
    def rank(self) -> Int32:
        return thread_index()

    def sync(self) -> None:
        cute.arch.sync_threads()

    def sum(self, value: Any) -> tuple[Int64, Int64]:
        """Returns the sum over the lower ranks, and over all."""
        through_here, total = self._scan(Int64(value), lambda a, b: a + b)
        return through_here - value, total

    def max(self, value: Any) -> Int64:
        return self._scan(Int64(value), maximum)[1]

    @cute.jit
    def sum_lanes(self, values: list, lanes: Int32) -> list:
        """Sums each value, of any sign, over every `lanes` neighbours: a power of two, and at most a warp."""
        distance = Int32(1)
        while distance < lanes:
            values = [value + cute.arch.shuffle_sync_bfly(value, distance) for value in values]
            distance *= 2
        return values

    @cute.jit
    def _scan(self, value: Int64, combine: Constexpr[Callable[[Int64, Int64], Int64]]) -> tuple[Int64, Int64]:
        # The loops stay rolled: this code runs once, so fetching it costs more than executing it.
        for step in cutlass.range(5, unroll=1):
            source = lane_index() - (1 << step)
            value = combine(value, select(source >= 0, Int64(cute.arch.shuffle_sync(value, source)), 0))
        warp = thread_index() >> 5
        self.sync()
        if lane_index() == WARP - 1:
            store(self.shared + 8 * warp, value)
        self.sync()
        total = Int64(0)
        for other in cutlass.range(_WARPS, unroll=1):
            part = load(Int64, self.shared + 8 * other)
            value, total = combine(value, select(warp > other, part, 0)), combine(total, part)
        return value, total
