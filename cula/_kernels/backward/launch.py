"""The host function of KDA's backward, which enqueues two kernels: the sweeps, then the groups."""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from cula._blocks.sequences import count_rows
from cula._device.memory import zero_record
from cula._device.ptx import select
from cula._device.tma import make_tensor_map
from cula._kernels.backward.context import GROUP_THREADS, GroupMaps, shared_bytes
from cula._kernels.backward.groups import group_kernel
from cula._kernels.backward.sweeps import Sweep, sweep_kernel
from cula._kernels.prefill.chunks import CHUNK_THREADS
from cula._kernels.prefill.context import Rule
from cula._kernels.prefill.kda.rule import kda_rule
from cula._kernels.prefill.launch import at, enqueue, make_tensor_maps
from cula._plan.arguments import Batch, Operands, Recurrence, Tokens
from cula._plan.backward import BACKWARD_ADDRESSES, GROUP, BackwardLayouts, Gradients, Workspace, find_slot
from cula._plan.spec import HEAD_SIZE, BackwardSpec


def build(spec: BackwardSpec) -> tuple[Any, tuple]:
    addresses = (Int64(0) for _ in range(BACKWARD_ADDRESSES))
    return _launch, (kda_rule(spec), zero_record(BackwardLayouts), make_fake_stream(), *addresses)


@cute.jit
def _launch(rule: Constexpr[Rule], layouts: BackwardLayouts, stream: CUstream, *addresses: Int64) -> None:
    layouts, gradients, workspace = _locate(layouts, *addresses)
    batch, recurrence = layouts.batch, layouts.recurrence
    along, against = _describe_sweeps(rule, layouts, gradients, workspace)
    jobs, directions = batch.sequences * batch.heads, select(layouts.state_only != 0, 1, 2)
    sweep_kernel(rule, along, against, recurrence).launch(
        grid=(jobs, directions, 1),
        block=(CHUNK_THREADS, 1, 1),
        smem=rule.layout.size,
        stream=stream,
        min_blocks_per_mp=1,
    )
    rows, maps = count_rows(batch), against.maps
    errors = make_tensor_map(along.operands.out, BFloat16, rows, batch.tokens, batch.heads)
    write_gradients = make_tensor_map(against.operands.out, BFloat16, rows, batch.tokens, batch.heads)
    assert maps.g is not None
    group_maps = GroupMaps(maps.q, maps.k, maps.g, maps.v, errors, write_gradients)
    ctas = find_slot(rows * batch.tokens, batch.sequences, GROUP) * batch.heads
    arguments = (rule.spec, group_maps, layouts.operands.beta, batch, recurrence, gradients, workspace)
    if layouts.state_only == 0:
        enqueue(group_kernel(*arguments), ctas, GROUP_THREADS, shared_bytes(rule.spec.arch), stream, early=False)


def _locate(layouts: BackwardLayouts, *addresses: Int64) -> tuple[BackwardLayouts, Gradients, Workspace]:
    operands, batch, recurrence, final_gradient, initial_gradient, state_only = layouts
    rates, dt_bias, offsets, initial, from_final, to_initial, *buffers = addresses[len(operands) :]
    located = BackwardLayouts(
        Operands(*map(at, operands, addresses)),
        batch._replace(offsets=at(batch.offsets, offsets), initial=at(batch.initial, initial)),
        recurrence._replace(rates=at(recurrence.rates, rates), dt_bias=at(recurrence.dt_bias, dt_bias)),
        at(final_gradient, from_final),
        at(initial_gradient, to_initial),
        state_only,
    )
    count = len(Gradients._fields)
    return located, Gradients(*buffers[:count]), Workspace(*buffers[count:])


def _describe_sweeps(
    rule: Rule, layouts: BackwardLayouts, gradients: Gradients, workspace: Workspace
) -> tuple[Sweep, Sweep]:
    """Until the groups overwrite them, dq's buffer holds the errors and dv's the gradients of the writes."""
    operands, batch, recurrence, final_gradient, initial_gradient, _ = layouts
    token_stride = Int64(batch.heads) * HEAD_SIZE
    dense = Tokens(Int64(0), token_stride * batch.tokens, token_stride, Int64(HEAD_SIZE))
    along = operands._replace(out=at(dense, gradients.q))
    against = operands._replace(v=operands.out, out=at(dense, gradients.v))
    backwards = batch._replace(initial=final_gradient, final=initial_gradient)
    return (
        _describe_sweep(rule, along, batch, recurrence, workspace.states),
        _describe_sweep(rule, against, backwards, recurrence, workspace.state_gradients),
    )


def _describe_sweep(rule: Rule, operands: Operands, batch: Batch, recurrence: Recurrence, snapshots: Int64) -> Sweep:
    batch = batch._replace(checkpoints=batch.checkpoints._replace(states=at(batch.checkpoints.states, snapshots)))
    return Sweep(make_tensor_maps(rule, operands, batch, recurrence), operands, batch)
