"""The host function of prefill, which enqueues the plan kernel, if there is scratch for a plan, and the chunk kernel.

Its records describe layouts, which the caller converts once and reuses, and the addresses come as plain arguments.
"""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from cula._blocks.planner import Costs, make_plan
from cula._blocks.sequences import count_rows
from cula._device.memory import shared_start, zero_record
from cula._device.ptx import divide, let_next_kernel_start
from cula._device.team import TEAM_SHARED_BYTES, TEAM_THREADS, Team
from cula._device.tma import make_tensor_map
from cula._kernels.prefill.chunks import CHUNK_THREADS, chunk_kernel
from cula._kernels.prefill.context import Rule, TensorMaps
from cula._kernels.prefill.kda.rule import kda_rule
from cula._kernels.prefill.lightning import lightning_rule
from cula._plan.arguments import PREFILL_ADDRESSES, Batch, Operands, PrefillLayouts, Recurrence, Schedule
from cula._plan.spec import LightningSpec, PrefillSpec


def build(spec: PrefillSpec | LightningSpec) -> tuple[Any, tuple]:
    rule = kda_rule(spec) if isinstance(spec, PrefillSpec) else lightning_rule(spec)
    addresses = (Int64(0) for _ in range(PREFILL_ADDRESSES))
    return _launch, (rule, zero_record(PrefillLayouts), make_fake_stream(), *addresses)


@cute.kernel
def plan_kernel(costs: Constexpr[Costs], batch: Batch, schedule: Schedule) -> None:
    let_next_kernel_start()
    make_plan(Team(shared_start(alignment=8)), costs, batch, schedule)


@cute.jit
def _launch(rule: Constexpr[Rule], layouts: PrefillLayouts, stream: CUstream, *addresses: Int64) -> None:
    operands, batch, recurrence, schedule = _locate(layouts, *addresses)
    arguments = (rule, make_tensor_maps(rule, operands, batch, recurrence), operands, batch, recurrence, schedule)
    if schedule.scratch != 0:
        enqueue(plan_kernel(rule.costs, batch, schedule), 1, TEAM_THREADS, TEAM_SHARED_BYTES, stream, early=False)
    # The first round's CTAs, if the plan has that many, and then the main round's.
    enqueue(chunk_kernel(*arguments), schedule.map_capacity + schedule.ctas, CHUNK_THREADS, rule.layout.size, stream)


def at(record: Any, address: Int64) -> Any:
    return record._replace(address=address)


def _locate(layouts: PrefillLayouts, scratch: Int64, *addresses: Int64) -> PrefillLayouts:
    operands, batch, recurrence, schedule = layouts
    rates, dt_bias, offsets, initial, final, slots, has_initial, saved_offsets, saved = addresses[len(operands) :]
    checkpoints = batch.checkpoints
    return PrefillLayouts(
        Operands(*map(at, operands, addresses)),
        batch._replace(
            offsets=at(batch.offsets, offsets),
            initial=at(batch.initial, initial),
            final=at(batch.final, final),
            has_initial=has_initial,
            slots=at(batch.slots, slots),
            checkpoints=checkpoints._replace(
                offsets=at(checkpoints.offsets, saved_offsets), states=at(checkpoints.states, saved)
            ),
        ),
        recurrence._replace(rates=at(recurrence.rates, rates), dt_bias=at(recurrence.dt_bias, dt_bias)),
        schedule._replace(scratch=scratch),
    )


def enqueue(kernel: Any, ctas: Any, threads: int, shared: int, stream: CUstream, early: bool = True) -> None:
    """An `early` kernel starts while the one before it runs, and waits for it on the device."""
    kernel.launch(
        grid=(ctas, 1, 1), block=(threads, 1, 1), smem=shared, stream=stream, min_blocks_per_mp=1, use_pdl=early
    )


def make_tensor_maps(rule: Rule, operands: Operands, batch: Batch, recurrence: Recurrence) -> TensorMaps:
    rows = count_rows(batch), batch.tokens
    key_heads = divide(batch.heads, recurrence.heads_per_key)
    return TensorMaps(
        k=make_tensor_map(operands.k, BFloat16, *rows, key_heads),
        v=make_tensor_map(operands.v, BFloat16, *rows, batch.heads),
        q=make_tensor_map(operands.q, BFloat16, *rows, key_heads),
        out=make_tensor_map(operands.out, BFloat16, *rows, batch.heads, store=True),
        g=None if rule.gate_dtype is None else make_tensor_map(operands.g, rule.gate_dtype, *rows, batch.heads),
    )
