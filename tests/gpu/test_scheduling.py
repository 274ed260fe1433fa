"""How work is dealt to the SMs must not show in the results."""

import random

import pytest
import torch

from cula._plan.scratch import SHORTEST_SEGMENT
from tests.accuracy import (
    Result,
    assert_accurate,
    assert_same_bits,
    check_kernel,
    count_differences,
    relative_error,
    run_kernel,
    run_reference,
)
from tests.inputs import (
    BOUNDED,
    CHUNK,
    FIXED,
    GIVEN,
    LONG,
    SEEDS,
    integers,
    make_inputs,
    offsets_of,
    run_prefill,
    set_beta,
    set_log_decay,
    slice_heads,
    slice_sequence,
    sm_count,
)
from tests.operators import both_operators, every_gate

pytestmark = pytest.mark.gpu

# Up to twice the deepest pipeline, so that every barrier ends a work item in each stage and phase.
CHUNK_COUNTS = range(15)


def length_of(chunks, rng):
    return chunks and chunks * CHUNK - rng.choice([0, rng.randrange(CHUNK)])


def run_each_alone(inputs, offsets, split):
    results = [run_kernel(slice_sequence(inputs, offsets, i), split) for i in range(len(offsets) - 1)]
    return Result(torch.cat([result.o for result in results], 1), torch.cat([result.state for result in results]))


@every_gate
def test_every_chunk_count_alone(gate, split):
    rng = random.Random(0)
    offsets = offsets_of(length_of(chunks, rng) for chunks in CHUNK_COUNTS)
    inputs = make_inputs(None, 2, gate, offsets=offsets)
    assert_accurate(run_each_alone(inputs, offsets, split), run_reference(inputs), inputs["cu_seqlens"])


@pytest.mark.parametrize("heads", [4, 13])
@every_gate
def test_every_chunk_count_among_many_work_items(gate, heads):
    rng = random.Random(heads)
    lengths = [length_of(chunks, rng) for chunks in CHUNK_COUNTS for _ in range(3)]
    rng.shuffle(lengths)
    check_kernel(make_inputs(None, heads, gate, offsets=offsets_of(lengths)))


@pytest.mark.parametrize("gate", [BOUNDED, GIVEN._replace(dtype=torch.float32), FIXED], ids=str)
@pytest.mark.parametrize("chunks", CHUNK_COUNTS)
def test_work_items_of_one_chunk_count_back_to_back(gate, chunks):
    rng = random.Random(chunks)
    lengths = [length_of(chunks, rng) for _ in range(sm_count() // 2 + 3)]
    check_kernel(make_inputs(None, 5, gate, offsets=offsets_of(lengths)))


@every_gate
def test_every_chunk_count_in_the_halves_of_split_sequences(gate):
    rng = random.Random(0)
    lengths = [length_of(2 * chunks, rng) for chunks in CHUNK_COUNTS]
    rng.shuffle(lengths)
    check_kernel(make_inputs(None, 17, gate, offsets=offsets_of(lengths)), [True])


@pytest.mark.parametrize("chunks", CHUNK_COUNTS[SHORTEST_SEGMENT:])
@every_gate
def test_every_chunk_count_in_a_prescan(gate, chunks):
    """Two SMs for each head make three segments."""
    check_kernel(make_inputs(3 * chunks * CHUNK, sm_count() // 2, gate), [True])


@pytest.mark.parametrize("waves", [1.01, 1.5])
@every_gate
def test_states_handed_on_to_level_the_last_wave(gate, waves):
    """The pool is updated in place and checkpoints fall on both sides of wherever a sequence changes hands."""
    rng = random.Random(0)
    sequences = int(waves * sm_count() / 7) + 1
    lengths = [rng.randrange(700, 800) for _ in range(sequences)]
    inputs = make_inputs(None, 7, gate, offsets=offsets_of(lengths))
    inputs["state_indices"] = integers(rng.sample(range(sequences), sequences))
    inputs["checkpoint_offsets"] = integers([sorted(rng.sample(range(1, length), 3)) for length in lengths])
    check_kernel(inputs)


@pytest.mark.parametrize("heads", [1, 2, 12, 33, 64, 66, 67, 96, 133, 200])
@both_operators
def test_head_counts(gate, heads):
    check_kernel(make_inputs(1025, heads, gate), [False, True, "auto"])


@every_gate
def test_one_long_sequence_among_short_ones(gate):
    lengths = [16 + 97 * i % 225 for i in range(40)]
    lengths.insert(17, 9001)
    check_kernel(make_inputs(None, 4, gate, offsets=offsets_of(lengths)), [False, True, "auto"])


@both_operators
def test_thousands_of_tiny_sequences(gate):
    lengths = random.Random(0).choices(range(6), k=2500)
    check_kernel(make_inputs(None, 1, gate, offsets=offsets_of(lengths)), [False, True, "auto"])


@every_gate
def test_unsplit_bits_do_not_depend_on_the_batch(gate):
    offsets = offsets_of([1300, 547, 0, 2048, 1, 963, 271, 33, 3063, 1200, 1201, 1202])
    inputs = make_inputs(None, 24, gate, offsets=offsets)
    together = run_kernel(inputs, False)
    assert together.o.isfinite().all()
    assert_same_bits(run_each_alone(inputs, offsets, False), together)

    one_head = slice_heads(inputs, 5, 6)
    assert_same_bits(run_kernel(one_head, False)[:2], (together.o[:, :, 5:6], together.state[:, 5:6]))


@every_gate
def test_repeated_calls_give_the_same_bits(gate, split):
    inputs = make_inputs(None, 48, gate, offsets=offsets_of([1238, 1199, 1240, 1216, 1187, 1203, 519]))
    first = run_kernel(inputs, split)
    assert sum(count_differences(run_kernel(inputs, split), first) for _ in range(100)) == 0


@every_gate
def test_repeated_split_calls_give_the_same_bits(gate):
    inputs = make_inputs(None, 3, gate, offsets=offsets_of([8000, 40, LONG]))
    first = run_kernel(inputs, True)
    assert sum(count_differences(run_kernel(inputs, True), first) for _ in range(100)) == 0


@every_gate
def test_pipeline_drains_on_zeros(gate):
    inputs = make_inputs(16224, 128, gate, with_state=False)
    inputs["q"] = inputs["k"] = inputs["v"].zero_()
    set_beta(inputs, 1)
    for split in (False, True) * 3:
        result = run_kernel(inputs, split)
        assert not result.o.any() and not result.state.any()


@every_gate
def test_splitting_keeps_long_memory(gate):
    inputs = make_inputs(131072, SEEDS, gate)
    set_log_decay(inputs, gate, -1e-5)
    set_beta(inputs, 1e-3)
    expected = run_reference(inputs)
    for seed in range(SEEDS):
        exact = expected.o[:, :, seed, None], expected.state[:, seed, None]
        unsplit, split = (run_prefill(**slice_heads(inputs, seed, seed + 1), use_intracard_cp=x) for x in (False, True))
        assert_accurate(unsplit, exact)
        for name, x, baseline, ref in zip(("o", "state"), split, unsplit, exact, strict=True):
            assert relative_error(x, ref) <= 1.2 * relative_error(baseline, ref), f"{name}, seed {seed}"
    assert not torch.equal(split[1], unsplit[1]), "the sequence was not split"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_splitting_changes_no_bit_where_history_dies(dtype):
    for seed in range(SEEDS):
        inputs = make_inputs(4096, 2, BOUNDED._replace(dtype=dtype), seed=seed)
        inputs["dt_bias"].zero_()
        assert count_differences(run_kernel(inputs, True), run_kernel(inputs, False)) == 0, f"seed {seed}"
