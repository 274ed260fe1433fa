"""Two duties that fall to a preparer's idle warps while the others invert.

The walking warps describe chunks a lap ahead. They share a cursor, and take turns at it in the order of the chunks.
The moving warps store a consumed stage's output, and load the next chunk into it.
"""

from typing import Any

import cutlass
from cutlass import BFloat16, Boolean, Constexpr, Int32, const_expr, cute

from cula._blocks.sequences import element_index
from cula._blocks.walk import Cursor, reach_chunk, skip_chunk
from cula._device.barriers import fence_async_proxy, sync_warp
from cula._device.memory import (
    fetch_floats,
    load_record,
    load_vector,
    prefetch_line,
    store_record,
    store_vector,
    zero_record,
)
from cula._device.ptx import divide, lane_index, opaque_thread_index, select
from cula._device.tiles import UNIT_BYTES
from cula._device.tma import Copy, Place, await_stores, load_tiles, store_tile
from cula._kernels.prefill.context import Context
from cula._kernels.prefill.ring import PREPARERS, Chunk, Stage
from cula._plan.arguments import Numbers
from cula._plan.spec import CHUNK

MOVING_WARP = 3


def _lag(stages: int) -> int:
    """After preparing chunk n, a preparer recycles the stage of chunk n - lag: its own last, if the ring allows."""
    lag = PREPARERS if stages >= 2 * PREPARERS else 0
    # Else a preparer could wait on a stage whose last load it has not seen end, and take that load for its own.
    assert lag or stages % PREPARERS == 0
    return lag


def walking_warp(stages: int) -> int:
    """Without a lag, a chunk is loaded right after it is described, so one warp does both."""
    return MOVING_WARP - 1 if _lag(stages) else MOVING_WARP


def _own_beta(context: Context, chunk: Chunk) -> Numbers:
    size = context.recurrence.beta_bytes
    return Numbers(chunk.betas + lane_index() * (context.operands.beta.token_stride * size), size)


def walk_on(context: Context, stage: Stage, number: Int32) -> None:
    """Follows the preparing of chunk `number` in `stage`."""
    ring = context.ring
    ring.turn.wait((number + ring.stages - 1) & 1)
    _describe_chunk(context, stage.next_lap())
    ring.turn.arrive()


@cute.jit
def recycle_stage(context: Constexpr[Context], prepared: Stage, number: Int32, more: Int32) -> None:
    """Follows the preparing of chunk `number`, or the end if there is no `more`."""
    stages = context.ring.stages
    lag = _lag(stages)
    following = context.ring.advance(prepared, stages - lag)
    stage, loads = following.next_lap(), (more != 0) & (number >= lag - stages)
    betas = _fetch_betas(context, following, loads) if const_expr(context.maps.g is not None) else None
    if (number >= lag) & (more + lag > 0):
        stage.consumed.wait(stage.parity)
        fence_async_proxy()  # on behalf of the state's warps, whose serial chain it would lengthen
        if const_expr(not context.prescan):
            _store_output(context, stage)
    if loads:
        if const_expr(context.rule.merge_band is not None and not context.prescan):
            if number == lag - 1:  # the last stage's first chunk
                context.ring.returned.wait(Int32(0))
        _load_chunk(context, following, betas)
    else:
        await_stores()


@cute.jit
def _fetch_betas(context: Constexpr[Context], stage: Stage, loads: Boolean) -> list[Int32]:
    """First, since they take as long to arrive as all that follows takes to start."""
    chunk = zero_record(Chunk)
    if loads:
        chunk = stage.read_chunk()
    # Inside the branch, the compiler would widen them at once, and so wait for them.
    return fetch_floats(_own_beta(context, chunk), 0, 1, lane_index() < chunk.live_rows)


@cute.jit
def _describe_chunk(context: Constexpr[Context], stage: Stage) -> None:
    ring, beta, recurrence = context.ring, context.operands.beta, context.recurrence
    share, cursor = ring.read_share(), load_record(Cursor, ring.cursor)
    cursor = reach_chunk(context.batch, context.schedule, share, cursor, context.sweeps)
    run = context.rule.choose_chunk(context.batch, cursor)
    betas = beta.address + element_index(beta, run.batch, run.token, run.head) * recurrence.beta_bytes
    chunk = Chunk(run, betas, divide(run.head, recurrence.heads_per_key), select(run.padding != 0, 0, run.rows))
    sync_warp()
    store_record(stage.chunk_address, chunk)
    store_record(ring.cursor, skip_chunk(cursor))
    if const_expr(context.maps.g is not None):
        if lane_index() < chunk.live_rows:
            prefetch_line(_own_beta(context, chunk).address)
    sync_warp()


@cute.jit
def _load_chunk(context: Constexpr[Context], stage: Stage, betas: list[Int32] | None) -> None:
    chunk = stage.read_chunk()
    *others, values = _list_copies(context, stage, chunk)
    if chunk.live_rows > 0:
        load_tiles(others, stage.loaded)
    context.rule.store_betas(context.recurrence, stage, betas)
    await_stores()  # The output was in v's place.
    if chunk.live_rows > 0:
        load_tiles([values], stage.loaded)
    stage.loaded.arrive()


def _list_copies(context: Context, stage: Any, chunk: Chunk) -> list[Copy]:
    maps, gate_dtype = context.maps, context.rule.gate_dtype
    place = Place(chunk.run.batch, chunk.run.token, chunk.run.head)
    key_place = place._replace(head=chunk.key_head)
    gates = [Copy(maps.g, gate_dtype, place, stage.g(gate_dtype.width // 8))] if maps.g else []
    queries = [Copy(maps.q, BFloat16, key_place, stage.q)] if context.has_queries else []
    return [*gates, Copy(maps.k, BFloat16, key_place, stage.k), *queries, Copy(maps.v, BFloat16, place, stage.v)]


@cute.jit
def _store_output(context: Constexpr[Context], stage: Stage) -> None:
    chunk, out = stage.read_chunk().run, context.operands.out
    if chunk.rows == CHUNK:
        store_tile(Copy(context.maps.out, BFloat16, Place(chunk.batch, chunk.token, chunk.head), stage.v))
    else:
        # TMA would write the whole tile, over the next sequence's rows.
        unit = opaque_thread_index() & 15
        for row in cutlass.range(lane_index() >> 4, chunk.rows, 2, unroll=4):
            address = out.address + 2 * element_index(out, chunk.batch, chunk.token + row, chunk.head)
            store_vector(address + unit * UNIT_BYTES, load_vector(Int32, stage.v.unit(row, unit)))
        fence_async_proxy()
        sync_warp()
