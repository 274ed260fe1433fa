"""What every role of the chunk kernel knows: its rule, its arguments and its shared memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cula._blocks.planner import Costs
from cula._blocks.tables import find_scratch
from cula._blocks.walk import Run, peek_chunk
from cula._device.mma import BACKENDS, Backend, Fragment
from cula._device.tma import TensorMap
from cula._kernels.prefill.ring import Ring, RingLayout
from cula._plan.arguments import Batch, Operands, Recurrence, Schedule
from cula._plan.scratch import Scratch


@dataclass(frozen=True)
class Scan:
    """Finds one matrix of a segment's map, S_out = S_in F + B."""

    start: Callable[..., Fragment]
    """(context, warp): its rows before the first token."""
    extend: Callable[..., Fragment]
    """(context, stage, warp, rows): takes them through a chunk."""
    store: Callable[..., None]
    """(context, warp, rows)"""


@dataclass(frozen=True, repr=False)
class Rule:
    """All that the pipeline needs to know of a kind of linear attention."""

    spec: Any
    layout: RingLayout
    costs: Costs
    gate_dtype: Any
    """Of g. None if there is neither g nor beta."""
    state_shift: float
    """What the state is held times."""
    preparer_registers: int
    load_head: Callable[..., Any]
    """(recurrence, head): what a preparing thread keeps for as long as the head stays the same."""
    prepare: Callable[..., None]
    """(context, stage, chunk, kept, preparer, warp): all of a chunk's work that does not depend on the state.

    Its warps must meet at a barrier, which also shows the moving warp what the walking warp last described.
    """
    advance: Callable[..., Fragment]
    """(context, stage, warp, state): takes a warp's rows of the state through a chunk, and leaves the output."""
    sweeps: tuple[tuple[Scan, ...], ...]
    """A pre-scan goes through its segment once for each, with those scans side by side."""
    prescan_preparer_registers: int
    merge_band: Callable[..., None] | None
    """(context, band): chains the segments' maps, in the state's warps. None if nothing is ever split."""
    choose_chunk: Callable[..., Run] = lambda batch, cursor: peek_chunk(cursor)
    """(batch, cursor): the chunk to take at this step of the walk."""
    store_betas: Callable[..., None] = lambda recurrence, stage, words: None
    """(recurrence, stage, words): takes each lane's beta as fetched, into a stage that nothing else uses then."""
    reads_queries: bool = True

    def __repr__(self) -> str:
        """The DSL names a kernel after this."""
        return self.spec.name


class TensorMaps(NamedTuple):
    k: TensorMap
    v: TensorMap
    q: TensorMap
    out: TensorMap
    g: TensorMap | None


@dataclass(frozen=True)
class Context:
    rule: Rule
    maps: TensorMaps
    operands: Operands
    batch: Batch
    recurrence: Recurrence
    schedule: Schedule
    ring: Ring
    prescan: bool = False
    """The pre-scan is the same roles without q and without output."""

    @property
    def has_queries(self) -> bool:
        return self.rule.reads_queries and not self.prescan

    @property
    def sweeps(self) -> int:
        """0 outside a pre-scan."""
        return len(self.rule.sweeps) * self.prescan

    @property
    def scratch(self) -> Scratch:
        return find_scratch(self.batch, self.schedule)

    @property
    def mma(self) -> Backend:
        return BACKENDS[self.rule.spec.mma]
