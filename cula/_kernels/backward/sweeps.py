"""The sweep kernel: prefill's pipeline under two more rules, which share no data and so run side by side.

Along the tokens, the state gives each token's error E: v, less what the state recalls for k. The token writes beta E.
Against them, the state's gradient gives W, the gradient of that write. Both are stored as prefill stores its output.
As there, every matrix is transposed: its rows are value channels and its columns are tokens.
"""

import dataclasses
from typing import NamedTuple

from cutlass import Constexpr, Float32, Int32, cute

from cula._blocks.gate import ChannelGate
from cula._blocks.inverse import keep_lower
from cula._blocks.sequences import make_port, select_port
from cula._blocks.walk import Cursor, Run, peek_chunk
from cula._device.memory import shared_start, zero_record
from cula._device.mma import Fragment, Operand
from cula._device.ptx import Pair, block_index, divide, minimum, multiply_pairs, pack, pack_two_terms, select, unpack
from cula._device.tiles import load_transposed_fragment, store_transposed_fragment
from cula._device.vectors import load_column_scales, scale_columns
from cula._kernels.backward.snapshots import state_address, state_gradient_address, store_state_gradient
from cula._kernels.prefill.chunks import open_ring, run_roles, take_duty
from cula._kernels.prefill.context import Context, Rule, TensorMaps
from cula._kernels.prefill.kda.advance import find_residuals, load_values, start_solving, start_update
from cula._kernels.prefill.kda.prepare import form_gram, invert_chunk, write_inverse
from cula._kernels.prefill.kda.stage import INVERSE_COLUMN, SCORES_COLUMN, STATE_SHIFT, KdaStage
from cula._kernels.prefill.ring import Chunk, Ring
from cula._plan.arguments import Batch, Operands, Recurrence, Schedule, StateKind
from cula._plan.backward import GROUP
from cula._plan.spec import CHUNK, HEAD_SIZE


class Sweep(NamedTuple):
    maps: TensorMaps
    operands: Operands
    batch: Batch
    """The address of its checkpoints is that of its snapshots."""


@cute.kernel
def sweep_kernel(rule: Constexpr[Rule], along: Sweep, against: Sweep, recurrence: Recurrence) -> None:
    """A CTA takes one job, in the direction that its row of the grid gives."""
    if cute.arch.block_idx()[1] == 0:
        _sweep(_against(rule), against, recurrence)
    else:
        _sweep(_along(rule), along, recurrence)


def _sweep(rule: Rule, sweep: Sweep, recurrence: Recurrence) -> None:
    ring = Ring(shared_start(alignment=1024), rule.layout)
    unplanned = zero_record(Schedule)._replace(ctas=sweep.batch.sequences * sweep.batch.heads)
    rule = dataclasses.replace(rule, preparer_registers=104, merge_band=None)
    context = Context(rule, *sweep, recurrence, unplanned, ring)
    open_ring(context)
    take_duty(context)
    run_roles(context)


def _along(rule: Rule) -> Rule:
    return dataclasses.replace(
        rule,
        choose_chunk=_end_groups,
        prepare=_prepare_along,
        advance=_find_errors,
        reads_queries=False,
    )


def _against(rule: Rule) -> Rule:
    return dataclasses.replace(
        rule,
        state_shift=1 / STATE_SHIFT,  # Unlike the state, it is read through plain tiles and updated by anchored ones.
        choose_chunk=_mirror,
        prepare=_prepare_against,
        advance=_retreat,
    )


def _end_groups(batch: Batch, cursor: Cursor) -> Run:
    """The next chunk, which stores the state if another group follows it."""
    run = peek_chunk(cursor)
    ends_group = ((cursor.position + CHUNK) & (GROUP - 1) == 0) & (cursor.rest.rows > CHUNK)
    next_row = run.batch * batch.tokens + run.token + CHUNK
    snapshot = state_address(batch.checkpoints.states.address, batch, next_row, run.head)
    return run._replace(sink=select_port(ends_group, make_port(StateKind.FP32, snapshot), run.sink))


def _mirror(batch: Batch, cursor: Cursor) -> Run:
    """The chunk that is as many from the sequence's end as the cursor is from its start."""
    run, length = peek_chunk(cursor), cursor.position + cursor.rest.rows
    position = select(run.rows > 0, ((length - 1) & -CHUNK) - cursor.position, cursor.position)
    return run._replace(token=run.token + (position - cursor.position), rows=minimum(length - position, CHUNK))


@cute.jit
def _prepare_along(
    context: Constexpr[Context], stage: KdaStage, chunk: Chunk, gate: ChannelGate, preparer: Int32, warp: Int32
) -> None:
    """Beta scales the columns here, and not the rows, so that the inverse gives the errors and not the writes."""
    gram = form_gram(context, stage, chunk, gate, preparer, warp, weigh_rows=False)
    if warp < 2:
        lower = scale_columns(gram, load_column_scales(stage.solution_scales, CHUNK))
        write_inverse(stage, invert_chunk(stage, lower, preparer, warp), warp)


def _find_errors(context: Context, stage: KdaStage, warp: Int32, state: Fragment) -> Fragment:
    mma = context.mma
    recalled = mma.start(pack(mma.finish(state)), Operand(stage.k, CHUNK), HEAD_SIZE)
    values, key_scales = load_values(stage, warp), load_column_scales(stage.row_scales, CHUNK)
    solved = start_solving(mma, stage, find_residuals(values, mma.finish(recalled), key_scales))
    state = scale_columns(state, load_column_scales(stage.decay, HEAD_SIZE))
    errors = pack(mma.finish(solved))
    # From the rounded errors, as the groups will: their state, which nothing corrects, then follows this one.
    writes = pack(scale_columns(unpack(errors), load_column_scales(stage.solution_scales, CHUNK)))
    # Writes under a repeated key cancel. The keys' rounding does not, and would swamp the gates' gradients.
    state = mma.start(writes, Operand(stage.final_k_rest, HEAD_SIZE, transposed=True), CHUNK, add_to=state)
    state = start_update(mma, stage, writes, state)
    store_transposed_fragment(stage.v, 16 * warp, errors)
    return mma.finish(state)


@cute.jit
def _prepare_against(
    context: Constexpr[Context], stage: KdaStage, chunk: Chunk, gate: ChannelGate, preparer: Int32, warp: Int32
) -> None:
    """Writes the transposes of (I + L)^-1 and of the scores."""
    gram, first_row = form_gram(context, stage, chunk, gate, preparer, warp, weigh_rows=True), 16 * (warp & 1)
    if warp < 2:
        leading, trailing = pack_two_terms(invert_chunk(stage, gram, preparer, warp))
        store_transposed_fragment(stage.solution, INVERSE_COLUMN + first_row, leading)
        store_transposed_fragment(stage.solution, INVERSE_COLUMN + CHUNK + first_row, trailing)
    else:
        store_transposed_fragment(stage.solution, SCORES_COLUMN + first_row, pack(keep_lower(gram, first_row)))


def _retreat(context: Context, stage: KdaStage, warp: Int32, gradient: Fragment) -> Fragment:
    """Takes the state's gradient from after the chunk to before it. The output's gradient is in v's place."""
    mma = context.mma
    gradient = mma.finish(gradient)
    rounded = pack(gradient)
    from_state = mma.start(rounded, Operand(stage.final_k, CHUNK), HEAD_SIZE)
    _store_snapshot(context, stage, rounded)
    outputs = load_transposed_fragment(stage.v, CHUNK, 16 * warp)
    direct = mma.start(outputs, Operand(stage.solution, CHUNK, SCORES_COLUMN), CHUNK, add_to=mma.finish(from_state))

    # A write also counts through the errors of the later tokens.
    solved = start_solving(mma, stage, mma.finish(direct))
    gradient = scale_columns(gradient, load_column_scales(stage.decay, HEAD_SIZE))
    of_queries = scale_columns(load_values(stage, warp), load_column_scales(stage.row_scales + 4 * CHUNK, CHUNK))
    of_writes = scale_columns(mma.finish(solved), load_column_scales(stage.row_scales, CHUNK))
    of_keys = [-value for value in scale_columns(of_writes, load_column_scales(stage.solution_scales, CHUNK))]

    readers = Operand(stage.k, HEAD_SIZE, transposed=True)
    gradient = mma.start(pack(of_keys + of_queries), readers, 2 * CHUNK, add_to=gradient)
    store_transposed_fragment(stage.v, 16 * warp, pack(of_writes))
    return mma.finish(gradient)


def _store_snapshot(context: Context, stage: KdaStage, shifted: list[Pair]) -> None:
    batch, run = context.batch, stage.read_chunk().run
    sequence, row = divide(block_index(), batch.heads), run.batch * batch.tokens + run.token
    address = state_gradient_address(batch.checkpoints.states.address, batch, sequence, row, run.head)
    store_state_gradient(address, multiply_pairs(shifted, pack([Float32(STATE_SHIFT)] * 2) * len(shifted)))
