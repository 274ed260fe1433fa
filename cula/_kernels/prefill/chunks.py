"""The chunk kernel: a CTA of four warpgroups that walks its share of the jobs, one chunk at a time."""

import dataclasses

from cutlass import Constexpr, Int32, Int64, const_expr, cute

from cula._blocks.duties import Duty, await_plan, take_share
from cula._blocks.sequences import element_index, load_offset
from cula._blocks.state_io import STATE_WARPS
from cula._blocks.walk import start_walk
from cula._device.barriers import fence_async_proxy
from cula._device.memory import shared_start, store_record, store_vector
from cula._device.ptx import WARP, WARPGROUP, divide, maximum, pin, thread_index, warp_index
from cula._device.tiles import UNIT_BYTES
from cula._device.tma import prefetch_tensor_maps
from cula._kernels.prefill.context import Context, Rule, TensorMaps
from cula._kernels.prefill.merge import await_finished, merge, report_finished
from cula._kernels.prefill.ring import PREPARERS, Ring
from cula._kernels.prefill.roles import run_preparer, run_prescan, run_recurrence
from cula._plan.arguments import Batch, Operands, Recurrence, Schedule, Tokens

_PREPARER_THREADS = PREPARERS * WARPGROUP
_STATE_THREADS = STATE_WARPS * WARP
CHUNK_THREADS = _PREPARER_THREADS + _STATE_THREADS

_REGISTERS_OF_BOTH = 2 * 64 * 1024 // CHUNK_THREADS  # a thread of each role: they have as many


@cute.kernel
def chunk_kernel(
    rule: Constexpr[Rule],
    maps: TensorMaps,
    operands: Operands,
    batch: Batch,
    recurrence: Recurrence,
    schedule: Schedule,
) -> None:
    ring = Ring(shared_start(alignment=1024), rule.layout)
    _start(Context(rule, maps, operands, batch, recurrence, schedule, ring))


@cute.jit
def open_ring(context: Constexpr[Context]) -> None:
    """It is ready after `take_duty`."""
    if thread_index() == WARP:
        _initialize_barriers(context.ring)
        prefetch_tensor_maps(context.maps)


@cute.jit
def take_duty(context: Constexpr[Context]) -> Int32:
    ring = context.ring
    if warp_index() == 0:
        share = take_share(context.batch, context.schedule)
        store_record(ring.share_address, share)
        store_record(ring.cursor, start_walk(share))
    cute.arch.sync_threads()
    return cute.arch.make_warp_uniform(ring.read_share().duty)


@cute.jit
def _start(context: Constexpr[Context]) -> None:
    open_ring(context)
    schedule = await_plan(context.batch, context.schedule)
    duty = take_duty(_afresh(dataclasses.replace(context, schedule=schedule)))
    if duty == Duty.PRESCAN.value:
        run_roles(dataclasses.replace(context, prescan=True))
    elif duty != Duty.NONE.value:
        run_roles(context)


def _afresh(context: Context) -> Context:
    """Keeps the compiler from working out the plan's addresses once, and holding them in the roles' registers."""
    return dataclasses.replace(context, schedule=Schedule(*pin(context.schedule)))


@cute.jit
def run_roles(context: Constexpr[Context]) -> None:
    warp, rule = warp_index(), context.rule
    preparer_registers = rule.prescan_preparer_registers if const_expr(context.prescan) else rule.preparer_registers
    if warp < STATE_WARPS:
        cute.arch.setmaxregister_increase(_REGISTERS_OF_BOTH - preparer_registers)
        if const_expr(context.prescan):
            run_prescan(context, warp)
            report_finished(context)
        else:
            _begin_round(context, warp)
            run_recurrence(context, warp)
            if context.ring.read_share().duty == Duty.LEAD.value:
                report_finished(context)
    else:
        cute.arch.setmaxregister_decrease(preparer_registers)
        run_preparer(context, (warp - STATE_WARPS) >> 2, warp & 3)


@cute.jit
def _begin_round(context: Constexpr[Context], warp: Int32) -> None:
    """The state's warps do this while the ring fills. They meet before they load a state."""
    share = context.ring.read_share()
    if share.duty == Duty.MAIN.value:
        _zero_unused_rows(context.batch, context.operands.out, share.rank, context.schedule.ctas)
    if const_expr(context.rule.merge_band is not None):
        if share.awaited > 0:
            merge(_afresh(context), warp)
        context.ring.returned.arrive()
        if share.awaited > 0:
            await_finished(context, warp, share.awaited)


def _initialize_barriers(ring: Ring) -> None:
    for slot in range(ring.stages):
        stage = ring.stage(Int32(slot))
        stage.loaded.initialize(warps=1)
        stage.prepared.initialize(warps=WARPGROUP // WARP)
        stage.consumed.initialize(warps=STATE_WARPS)
    ring.turn.initialize(warps=1)
    ring.returned.initialize(warps=STATE_WARPS)
    fence_async_proxy()


@cute.jit
def _zero_unused_rows(batch: Batch, out: Tokens, rank: Int32, ctas: Int32) -> None:
    """Rows before the first offset and after the last belong to no sequence. Sixteen threads clear one head's row."""
    if batch.offsets.address != 0:
        first = load_offset(batch, Int32(0))
        used = maximum(load_offset(batch, batch.sequences) - first, 0)
        item = Int64(rank * (_STATE_THREADS // 16) + (thread_index() >> 4))
        while item < Int64(batch.tokens - used) * batch.heads:
            unused = divide(item, batch.heads)
            token = unused + Int32(unused >= first) * used
            address = out.address + 2 * element_index(out, 0, token, item - unused * batch.heads)
            store_vector(address + (thread_index() & 15) * UNIT_BYTES, [Int32(0)] * 4)
            item += ctas * (_STATE_THREADS // 16)
