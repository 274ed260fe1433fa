"""The backward, on the inputs that break the forward and on its own."""

import math

import pytest
import torch

import cula
from cula._plan.backward import GROUP
from tests.accuracy import assert_same_bits
from tests.gradients import (
    GRADIENT_TOLERANCE,
    check_gradients,
    differentiate,
    differentiate_reference,
    draw_result_gradients,
    gradient_errors,
)
from tests.inputs import (
    BOUNDED,
    CHUNK,
    GATES,
    GIVEN,
    HEAD_SIZE,
    LONG,
    PER_TOKEN,
    SEEDS,
    SOFTPLUS,
    Draw,
    make_inputs,
    offsets_of,
    packed_views,
    repeat_keys,
    set_beta,
    set_log_decay,
)

pytestmark = pytest.mark.gpu

deep_gates = pytest.mark.parametrize("gate", [gate for gate in GATES if gate.reaches(-math.inf)], ids=str)
one_of_each_gate = pytest.mark.parametrize("gate", [BOUNDED, SOFTPLUS, GIVEN], ids=str)


def check_log_decay(gate, log_decay, tokens=LONG):
    inputs = make_inputs(tokens, SEEDS, gate)
    set_log_decay(inputs, gate, log_decay)
    check_gradients(inputs)


def test_ordinary_inputs(gate):
    inputs = make_inputs(LONG, SEEDS, gate)
    if "A_log" in inputs:
        inputs["A_log"] = Draw(2).uniform(-1, 1, SEEDS)
    check_gradients(inputs)


@pytest.mark.parametrize("unused", [0, 1], ids=["state alone", "output alone"])
def test_one_result_alone(unused):
    inputs = make_inputs(GROUP + 9, SEEDS)
    check_gradients(inputs, [None if index == unused else x for index, x in enumerate(draw_result_gradients(inputs))])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("state_v_first", [True, False])
def test_state_layouts_and_grouped_heads(state_v_first, dtype):
    inputs = make_inputs(GROUP + 9, 6, batch=2, qk_heads=2) | {"state_v_first": state_v_first, "allow_neg_eigval": True}
    check_gradients(inputs | packed_views(inputs) | {"initial_state": inputs["initial_state"].to(dtype)})


@pytest.mark.parametrize("tokens", [1, 15, 31, 33, 63, 65, GROUP, GROUP + 1])
def test_ragged_tails(tokens):
    check_gradients(make_inputs(tokens, SEEDS, batch=2))


@one_of_each_gate
def test_a_ragged_batch(gate):
    check_gradients(make_inputs(gate=gate, heads=SEEDS, offsets=offsets_of([0, 1, GROUP - 1, 0, 2 * GROUP, 65, 0], 7)))


@one_of_each_gate
def test_a_neighbours_nan_stays_out_and_unused_rows_get_zeros(gate):
    inputs = make_inputs(64, SEEDS, gate, offsets=[0, 17, 40])
    given = draw_result_gradients(inputs)
    clean = differentiate(inputs, given)
    for x in (given[0], *map(inputs.get, PER_TOKEN)):
        x[:, 17:] = torch.nan
    beside = differentiate(inputs, given)
    for name in PER_TOKEN:
        assert_same_bits(beside[name][:, :17], clean[name][:, :17])
        assert not beside[name][:, 40:].any()


@pytest.mark.parametrize(("tokens", "offsets"), [(0, None), (0, [0, 0]), (5, [0, 0]), (5, [0])])
def test_without_tokens_the_gradient_passes_through(tokens, offsets):
    inputs = make_inputs(tokens, offsets=offsets)
    given = draw_result_gradients(inputs)
    gradients = differentiate(inputs, given)
    assert_same_bits(gradients.pop("initial_state"), given[1])
    assert not any(x.any() for x in gradients.values())


@pytest.mark.parametrize("log_decay", [0.0, -5.0, "either"])
def test_gates_at_the_bound_or_at_zero(log_decay):
    check_log_decay(GIVEN, -5.0 * Draw(1).chance(0.5, LONG, SEEDS, 1) if log_decay == "either" else log_decay)


@deep_gates
def test_deep_gates_get_their_gradient_relative_to_its_own_size(gate):
    check_log_decay(gate, Draw(1).uniform(-30, -10, 256, SEEDS, HEAD_SIZE), tokens=256)


@deep_gates
def test_steep_channels_beside_slow_ones(gate):
    check_log_decay(gate, torch.where(Draw(1).chance(0.5, SEEDS, HEAD_SIZE), -2661, -1e-3))


@pytest.mark.parametrize(("gate", "spike"), [(SOFTPLUS, -6e4), (GIVEN, -6e4), (GIVEN, -math.inf)], ids=str)
def test_small_gates_count_after_a_spike(gate, spike):
    check_log_decay(gate, torch.where(Draw(1).chance(1 / CHUNK, LONG, SEEDS, HEAD_SIZE), spike, -1e-3))


@pytest.mark.parametrize("gate", [BOUNDED, SOFTPLUS], ids=str)
def test_rate_of_200(gate):
    inputs = make_inputs(LONG, SEEDS, gate)
    inputs["A_log"].fill_(math.log(200))
    inputs["g"] *= 3
    check_gradients(inputs)


@pytest.mark.parametrize("beta", [0, 1e-6])
def test_slow_decay_with_little_or_no_writing(beta):
    inputs = make_inputs(LONG, SEEDS, GIVEN)
    set_beta(inputs, beta)
    set_log_decay(inputs, GIVEN, -1e-4)
    check_gradients(inputs)


def test_rows_of_zeros():
    inputs = make_inputs(LONG, SEEDS)
    for name, is_zero in zip("qk", Draw(1).chance(0.1, 2, 1, LONG, SEEDS, 1), strict=True):
        inputs[name].masked_fill_(is_zero, 0)
    check_gradients(inputs)


@pytest.mark.parametrize(("names", "factor"), [("qk", 1e-4), ("qk", 1e4), ("v", 1e-8), ("v", 1e8)])
def test_tiny_and_huge_rows(names, factor):
    inputs = make_inputs(LONG, SEEDS, with_state=False)
    for name in names:
        inputs[name] *= factor
    check_gradients(inputs)


@pytest.mark.parametrize("factor", [1e-12, 1e8])
def test_tiny_and_huge_result_gradients(factor):
    inputs = make_inputs(LONG, SEEDS)
    check_gradients(inputs, [factor * x for x in draw_result_gradients(inputs)])


@pytest.mark.parametrize("factor", [1e-4, 1, 1e4])
def test_without_the_norm(factor):
    inputs = make_inputs(LONG, SEEDS, with_state=False) | {"use_qk_l2norm_in_kernel": False}
    inputs["q"] *= factor
    inputs["k"] *= factor
    set_beta(inputs, 0.5 / (HEAD_SIZE * factor**2))
    check_gradients(inputs)


def test_every_run_has_the_same_bits():
    inputs = make_inputs(heads=48, qk_heads=16, offsets=offsets_of([1238, 1199, 1240, 1216, 1187, 1203, 519]))
    given = draw_result_gradients(inputs)
    first = differentiate(inputs, given)
    for _ in range(20):
        assert_same_bits(differentiate(inputs, given), first)


def test_offsets_past_32_bits():
    """The last sequence's gradients are those that it has alone."""
    tokens, heads, last = 45_000, 96, 300
    inputs = make_inputs(heads=heads, offsets=[0, tokens - last, tokens], with_state=False)
    of_output = draw_result_gradients(inputs)[0]
    assert of_output.numel() * 8 > 2**32, "the state's gradients take eight bytes for each"
    whole = differentiate(inputs, (of_output, None))
    alone = inputs | {name: inputs[name][:, -last:] for name in PER_TOKEN} | {"cu_seqlens": None}
    expected = differentiate(alone, (of_output[:, -last:], None))
    assert_same_bits(*([each[name][:, -last:] for name in PER_TOKEN] for each in (whole, expected)))


@pytest.mark.parametrize("keys", [1, 2])
def test_repeated_keys_are_no_worse_than_in_fla(fla_chunk_kda, keys):
    inputs = make_inputs(2048, SEEDS, with_state=False)
    inputs |= {"use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True, "safe_gate": True}
    repeat_keys(inputs, keys)
    set_log_decay(inputs, BOUNDED, -Draw(1).log_uniform(4e-6, 2e-3, SEEDS, HEAD_SIZE))
    given = draw_result_gradients(inputs)[0], None
    expected = differentiate_reference(inputs, given)
    functions = cula.chunk_kda, fla_chunk_kda
    ours, theirs = (gradient_errors(differentiate(inputs, given, function), expected) for function in functions)
    assert all(ours[name] <= max(theirs[name], GRADIENT_TOLERANCE) for name in ours), (ours, theirs)


def test_peak_memory_is_no_more_than_flas(fla_chunk_kda):
    inputs = make_inputs(4096, 32, with_state=False)
    inputs |= {"use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True, "safe_gate": True}
    given = draw_result_gradients(inputs)[0], None

    def peak_of(function):
        differentiate(inputs, given, function)  # A first call may allocate more.
        torch.cuda.reset_peak_memory_stats()
        differentiate(inputs, given, function)
        return torch.cuda.max_memory_allocated()

    assert peak_of(cula.chunk_kda) <= peak_of(fla_chunk_kda)


def train_to_repeat(steps):
    """The losses of two of FLA's layers that learn to continue a sequence which repeats itself."""
    from fla.layers.kda import KimiDeltaAttention

    torch.manual_seed(0)
    vocabulary, width = 32, 256
    embedding, head = torch.nn.Embedding(vocabulary, width), torch.nn.Linear(width, vocabulary)
    layers = [KimiDeltaAttention(width, num_heads=2, layer_idx=index) for index in range(2)]
    optimizer = torch.optim.AdamW(torch.nn.ModuleList([embedding, *layers, head]).cuda().parameters(), lr=1e-3)
    losses = []
    for text in torch.randint(vocabulary, (steps, 16, 20), device="cuda").repeat(1, 1, 15):
        with torch.autocast("cuda", torch.bfloat16):
            x = embedding(text[:, :-1])
            for layer in layers:
                x = x + layer(torch.nn.functional.rms_norm(x, (width,)))[0]
            loss = torch.nn.functional.cross_entropy(head(x).mT, text[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def test_a_model_follows_the_loss_curve_that_it_has_on_fla(fla_chunk_kda, monkeypatch):
    expected = train_to_repeat(200)
    cula.integrations.fla.enable()
    monkeypatch.setattr("fla.ops.kda.chunk.ChunkKDAFunction", None)  # so that it cannot run on FLA's kernels
    actual = train_to_repeat(200)
    assert expected[-10:].mean() < expected[0] / 2
    torch.testing.assert_close(*(losses.view(-1, 10).mean(1) for losses in (actual, expected)), rtol=0.05, atol=0.02)
