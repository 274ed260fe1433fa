"""KDA over sequences that span the ranks of a process group, with one all-gather each way.

A part's tokens of one sequence are an affine map, `S_out = S_in F + B`. The state's gradient goes back through them as
`D_in = D_out Fᵀ + G`, where G comes from their own outputs. So each rank finds its maps alone, and chains the others'.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from cula._api.backward import Saved, as_prefill, choose_saved, differentiate, differentiate_state
from cula._api.prefill import PrefillSettings, check_prefill, prefill
from cula._api.shards import Shard, gather_parts
from cula._api.shortcuts import Results
from cula._launch.options import Options
from cula._plan.spec import HEAD_SIZE


def check_sharded(tensors: Sequence[Any], settings: tuple) -> Options:
    if choose_saved(tensors).initial_state is not None:
        raise NotImplementedError("with cp_context, initial_state must be None, got a tensor")
    if PrefillSettings(*settings).output_final_state:
        raise NotImplementedError("with cp_context, output_final_state must be False, got True")
    with torch.no_grad():
        return check_prefill(tensors, settings)[1]


@torch._disable_dynamo  # Unlike `torch.compiler.disable`, this does not import the compiler.
def sharded_prefill(tensors: Sequence[Any], settings: tuple, shard: Shard) -> Results:
    """Takes what `prefill` does, of this rank's tokens."""
    options = check_sharded(tensors, settings)._replace(state_v_first=True)
    return _Sharded.apply(shard, options, *choose_saved(tensors)), None


class _Sharded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Shard, options: Options, *tensors: Any) -> Tensor:
        saved = Saved(*tensors)
        maps = _zero_states(saved, len(shard.parts), 2)
        for part, own in zip(shard.parts, maps, strict=True):
            if part.later:
                _find_map(_only(saved, part.last), options, own, bool(part.earlier) and part.first == part.last)
        additions, transitions = gather_parts(shard, maps).unbind(1)
        starts = torch.stack([_chain(additions, transitions, part.earlier) for part in shard.parts])
        ctx.shard, ctx.options = shard, options
        ctx.save_for_backward(starts, transitions.contiguous(), *saved)
        return prefill(*as_prefill(_resume(saved, shard, starts), options))[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_gradient: Tensor) -> tuple[Tensor | None, ...]:
        starts, transitions, *tensors = ctx.saved_tensors
        shard, options, saved = ctx.shard, ctx.options, Saved(*tensors)
        from_outputs = torch.zeros_like(starts)
        for part, start, own in zip(shard.parts, starts, from_outputs, strict=True):
            if part.earlier:
                first = _only(saved, part.first)._replace(initial_state=start[None])
                own[:] = differentiate_state(first, out_gradient, options)[0]
        additions = gather_parts(shard, from_outputs)
        ends = [_chain(additions, transitions.mT, part.later) for part in shard.parts]
        final_gradient = _place(saved, shard, {part.last: end for part, end in zip(shard.parts, ends, strict=True)})
        *gradients, _ = differentiate(_resume(saved, shard, starts), out_gradient, final_gradient, options)
        return None, None, *gradients, None, None


def _find_map(sequence: Saved, options: Options, into: Tensor, is_middle: bool) -> None:
    """B is what a state of zero becomes, and F what the identity becomes with v = 0. Only a middle part needs F."""
    runs = [sequence]
    if is_middle:
        identity = torch.eye(HEAD_SIZE, dtype=into.dtype, device=into.device).expand_as(into[:1])
        runs.append(sequence._replace(v=torch.zeros_like(sequence.v), initial_state=identity))
    for run, matrix in zip(runs, into, strict=False):
        matrix[None] = prefill(*as_prefill(run, options, output_final_state=True))[1]


def _chain(additions: Tensor, transitions: Tensor, places: range) -> Tensor:
    """In float64, which neither autocast nor TF32 touches."""
    if not places:
        return torch.zeros_like(additions[0])
    state = additions[places[0]].double()
    for place in places[1:]:
        state = state @ transitions[place].double() + additions[place]
    return state.float()


def _only(saved: Saved, sequence: int) -> Saved:
    assert saved.cu_seqlens is not None
    return saved._replace(cu_seqlens=saved.cu_seqlens[sequence : sequence + 2])


def _resume(saved: Saved, shard: Shard, starts: Tensor) -> Saved:
    by_sequence = {part.first: start for part, start in zip(shard.parts, starts, strict=True)}
    return saved._replace(initial_state=_place(saved, shard, by_sequence))


def _place(saved: Saved, shard: Shard, by_sequence: dict[int, Tensor]) -> Tensor:
    """A state for each of the rank's sequences, which is zero where none is given."""
    states = _zero_states(saved, len(shard.cu_seqlens) - 1)
    for sequence, state in by_sequence.items():
        states[sequence] = state
    return states


def _zero_states(saved: Saved, *counts: int) -> Tensor:
    return saved.v.new_zeros(*counts, saved.v.shape[2], HEAD_SIZE, HEAD_SIZE, dtype=torch.float32)
