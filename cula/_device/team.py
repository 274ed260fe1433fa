"""Sums and maxima over the threads of a CTA."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, cute

from cula._device.memory import load, store
from cula._device.ptx import WARP, lane_index, maximum, select, thread_index

TEAM_THREADS = 256
_WARPS = TEAM_THREADS // WARP
_MOST_VALUES = 5  # in one sum
TEAM_SHARED_BYTES = 8 * _MOST_VALUES * _WARPS


@dataclass(frozen=True)
class Team:
    """All threads must make the same calls. `sum` and `max` take values of at least 0."""

    shared: Int32
    size = TEAM_THREADS

    @property
    def rank(self) -> Int32:
        return thread_index()

    def sync(self) -> None:
        cute.arch.sync_threads()

    def sum(self, values: list) -> tuple[list, list]:
        """Returns each value's sum over the lower ranks, and over all. Several take little longer than one."""
        assert len(values) <= _MOST_VALUES
        through_here, totals = self._scan(values, operator.add)
        return list(map(operator.sub, through_here, values)), totals

    def max(self, value: Any) -> Any:
        return self._scan([value], maximum)[1][0]

    @cute.jit
    def sum_lanes(self, values: list, lanes: Int32) -> list:
        """Sums each value, of any sign, over every `lanes` neighbours: a power of two, and at most a warp."""
        distance = Int32(1)
        while distance < lanes:
            values = [value + cute.arch.shuffle_sync_bfly(value, distance) for value in values]
            distance *= 2
        return values

    @cute.jit
    def _scan(self, values: list, combine: Constexpr[Callable[[Any, Any], Any]]) -> tuple[list, list]:
        # The loops stay rolled: this code runs once, so fetching it costs more than executing it.
        for step in cutlass.range(5, unroll=1):
            source = lane_index() - (1 << step)
            values = _combine_if(source >= 0, combine, values, [cute.arch.shuffle_sync(x, source) for x in values])
        warp = thread_index() >> 5
        self.sync()
        if lane_index() == WARP - 1:
            for index in cutlass.range_constexpr(len(values)):
                store(self._slot(warp, index), values[index])
        self.sync()
        totals = [type(value)(0) for value in values]
        for other in cutlass.range(_WARPS, unroll=1):
            parts = [load(type(value), self._slot(other, index)) for index, value in enumerate(values)]
            values, totals = _combine_if(warp > other, combine, values, parts), list(map(combine, totals, parts))
        return values, totals

    def _slot(self, warp: Int32, index: int) -> Int32:
        return self.shared + 8 * (_MOST_VALUES * warp + index)


def _combine_if(condition: Boolean, combine: Callable[[Any, Any], Any], values: list, others: list) -> list:
    return [select(condition, combine(x, type(x)(other)), x) for x, other in zip(values, others, strict=True)]
