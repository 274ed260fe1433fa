"""The loops of the two roles.

Two preparing warpgroups take chunks in turn, so that one's latencies hide under the other's arithmetic. Two more each
hold 64 rows of the [V, K] state in accumulators.
"""

from collections.abc import Callable

from cutlass import Constexpr, Float32, Int32, const_expr, cute, range_constexpr

from cula._blocks.state_io import STATE_REGISTERS, load_state, store_state, write_scratch
from cula._blocks.tables import map_address
from cula._blocks.walk import END, Run, first_head
from cula._device.barriers import fence_async_proxy
from cula._device.mma import Fragment
from cula._device.ptx import scale_all
from cula._kernels.prefill.context import Context, Scan
from cula._kernels.prefill.meetings import FIRST_DESCRIBED, whole_preparer
from cula._kernels.prefill.move import MOVING_WARP, recycle_stage, walk_on, walking_warp
from cula._kernels.prefill.ring import PREPARERS, Stage
from cula._plan.arguments import StateKind


@cute.jit
def run_preparer(context: Constexpr[Context], preparer: Int32, warp: Int32) -> None:
    """Starts a lap before the first chunk, with nothing to prepare, so that the same code fills the ring."""
    ring, rule = context.ring, context.rule
    slot = (preparer + ring.stages) & (PREPARERS - 1)
    stage, number, more = ring.stage(slot).next_lap(), slot - ring.stages, Int32(1)
    head = first_head(ring.read_share(), context.batch.heads)
    kept = rule.load_head(context.recurrence, head)
    while more != 0:
        if number < 0:
            whole_preparer(preparer).sync()
        else:
            stage.loaded.wait(stage.parity)
            chunk = stage.read_chunk()
            more = Int32(cute.arch.make_warp_uniform(chunk.run.rows) != END)
            if more != 0:
                if const_expr(not context.prescan):
                    if chunk.run.head != head:
                        head, kept = chunk.run.head, rule.load_head(context.recurrence, chunk.run.head)
                rule.prepare(context, stage, chunk, kept, preparer, warp)
                stage.prepared.arrive()
        if (warp == walking_warp(ring.stages)) & (more != 0):
            walk_on(context, stage, number)
            if const_expr(not context.prescan):
                if number == -ring.stages:
                    FIRST_DESCRIBED.arrive()
        if warp == MOVING_WARP:
            recycle_stage(context, stage, number, more)
        stage, number = ring.advance(stage, PREPARERS), number + PREPARERS


@cute.jit
def run_recurrence(context: Constexpr[Context], warp: Int32) -> None:
    ring, rule = context.ring, context.rule
    state, stage = [Float32(0)] * STATE_REGISTERS, ring.stage(Int32(0))
    FIRST_DESCRIBED.sync()
    chunk = _await_load(stage)
    while cute.arch.make_warp_uniform(chunk.rows) != END:
        if chunk.source.kind != StateKind.NONE.value:
            state = scale_all(load_state(chunk.source, warp), rule.state_shift)
        _await_preparation(stage)
        state = rule.advance(context, stage, warp, state)
        stage.consumed.arrive()
        if chunk.sink.kind != StateKind.NONE.value:
            store_state(chunk.sink, warp, scale_all(state, 1 / rule.state_shift))
        stage = ring.advance(stage, 1)
        chunk = _await_load(stage)


def run_prescan(context: Context, warp: Int32) -> None:
    """A CTA that pre-scans has one job."""
    stage = context.ring.stage(Int32(0))
    for scans in context.rule.sweeps:
        stage = _sweep(context, scans, stage, warp)


@cute.jit
def _sweep(context: Constexpr[Context], scans: Constexpr[tuple[Scan, ...]], stage: Stage, warp: Int32) -> Stage:
    found, more = [scan.start(context, warp) for scan in scans], Int32(1)
    while more != 0:
        _await_preparation(stage)
        found = [scan.extend(context, stage, warp, rows) for scan, rows in zip(scans, found, strict=True)]
        more = Int32(cute.arch.make_warp_uniform(stage.read_chunk().run.sink.kind) == StateKind.NONE.value)
        stage.consumed.arrive()
        stage = context.ring.advance(stage, 1)
    for index in range_constexpr(len(scans)):
        scans[index].store(context, warp, found[index])
    return stage


def scan_offset(extend: Callable[..., Fragment], shift: float) -> Scan:
    """B is the state after the segment, from zero."""

    def store(context: Context, warp: Int32, state: Fragment) -> None:
        write_scratch(map_address(context.scratch, context.ring.read_share().rank), warp, scale_all(state, 1 / shift))

    return Scan(lambda context, warp: [Float32(0)] * STATE_REGISTERS, extend, store)


def _await_preparation(stage: Stage) -> None:
    stage.prepared.wait(stage.parity)
    fence_async_proxy()  # on behalf of the preparers, which set the pace


def _await_load(stage: Stage) -> Run:
    """The state can then be loaded while the chunk is being prepared."""
    stage.loaded.wait(stage.parity)
    return stage.read_chunk().run
