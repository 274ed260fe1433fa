"""torch.compile, torch.export and the op behind them."""

import io

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import cula
from tests.accuracy import assert_same_bits, fresh_buffers
from tests.gpu.api.ops import check_op, with_subclass
from tests.inputs import (
    BOUNDED,
    FIXED,
    GIVEN,
    PER_TOKEN,
    SOFTPLUS,
    Draw,
    make_inputs,
    offsets_of,
    prefill_of,
    run_prefill,
)

# No size equals another by chance, which would tie them together in a trace.
BATCHES = [[5, 33, 9], [1, 70, 0, 12, 3]]
MODES = ["plain", "no state", "buffers", "in place", "pool", "lightning", "lightning pool"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def make_call(mode, lengths, device):
    gate = FIXED if "lightning" in mode else {"buffers": SOFTPLUS, "no state": GIVEN}.get(mode, BOUNDED)
    call = make_inputs(gate=gate, offsets=offsets_of(lengths), with_state=mode != "no state", device=device)
    sequences = torch.arange(len(lengths), device=device)
    if mode == "no state":
        call |= {"output_final_state": False, "scale": 0.25, "use_intracard_cp": False}
    elif mode == "buffers":
        call["checkpoint_offsets"] = sequences + 1
        call |= {name: x.zero_() for name, x in fresh_buffers(call).items()}
    elif "pool" in mode:
        call |= {
            "initial_state": Draw(1, device).normal(7, 2, 128, 128),
            "state_indices": sequences.flip(0),
            "pad_index": 0,
            "has_initial_state": sequences != 1,
            "checkpoint_offsets": torch.stack([sequences, sequences + 4], 1),
            "checkpoint_state": torch.zeros(len(lengths), 2, 2, 128, 128, device=device),
        }
    return call


def split(call):
    tensors = {name: x for name, x in call.items() if torch.is_tensor(x)}
    return tensors, {name: x for name, x in call.items() if name not in tensors}


class Step(torch.nn.Module):
    def __init__(self, mode, options):
        super().__init__()
        self.in_place, self.options = mode == "in place", options

    def forward(self, tensors):
        aliases = {"final_state": tensors["initial_state"], "out": tensors["v"]} if self.in_place else {}
        o, state = run_prefill(**tensors, **aliases, **self.options)
        return 2 * o, None if state is None else -state


def make_step(mode, device):
    tensors, options = split(make_call(mode, BATCHES[0], device))
    return Step(mode, options), tensors


def assert_like_eager(traced, step, mode, device):
    """Compares the results, and every argument afterwards, on batches of different sizes."""
    for lengths in BATCHES:
        actual, expected = (split(make_call(mode, lengths, device))[0] for _ in range(2))
        assert_same_bits((traced(actual), actual), (step(expected), expected))


@pytest.mark.parametrize(
    ("mode", "backend"), [*((mode, "aot_eager") for mode in MODES), ("in place", "inductor"), ("pool", "inductor")]
)
def test_compile_makes_one_graph_for_all_lengths(device, mode, backend):
    step, _ = make_step(mode, device)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_like_eager(torch.compile(step, backend=backend, fullgraph=True, dynamic=True), step, mode, device)


def test_compile_chunk_kda(device):
    inputs = make_inputs(40, gate=SOFTPLUS, batch=3, device=device)
    inputs |= {"use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True, "output_final_state": True}
    inputs |= {"chunk_size": 64, "scale": 0.5}
    compiled = torch.compile(cula.chunk_kda, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_bits(compiled(**inputs), cula.chunk_kda(**inputs))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("mode", ["plain", "in place", "pool", "lightning pool"])
def test_export_with_dynamic_lengths(device, mode, strict):
    step, tensors = make_step(mode, device)
    length, count = torch.export.Dim("length"), torch.export.Dim.DYNAMIC
    shapes = {name: {1: length} if name in PER_TOKEN else {0: count} for name in tensors}
    shapes |= dict.fromkeys(tensors.keys() & {"A_log", "dt_bias", "decay"})
    program = torch.export.export(step, (tensors,), dynamic_shapes=(shapes,), strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    assert_like_eager(torch.export.load(file).module(), step, mode, device)
    assert_like_eager(program.run_decompositions().module(), step, mode, device)


@pytest.mark.parametrize("mode", MODES)
def test_opcheck(device, mode):
    call = make_call(mode, BATCHES[0], device)
    check_op(prefill_of(call), call | ({"final_state": call["initial_state"]} if mode == "in place" else {}))


@pytest.mark.parametrize("mode", ["plain", "lightning"])
def test_a_tensor_subclass_goes_through_the_op_once(device, mode):
    step, _ = make_step(mode, device)
    assert_like_eager(lambda tensors: step(with_subclass(tensors)), step, mode, device)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "jit"] if hasattr(torch.jit, "trace") else ["make_fx"])
def test_other_tracers_see_the_call(device, launches, tracer):
    step, tensors = make_step("plain", device)
    graph = make_fx(step)(tensors) if tracer == "make_fx" else torch.jit.trace(step, (tensors,), check_trace=False)
    launches.clear()
    tensors["v"].neg_()
    assert_same_bits(graph(tensors), step(tensors))
    assert len(launches) == 2


def test_fake_tensors_launch_nothing(device, launches):
    step, tensors = make_step("plain", device)
    mode = FakeTensorMode()
    tensors = {name: mode.from_tensor(x) for name, x in tensors.items()}
    with mode:
        o, state = step(tensors)
    assert (o.shape, state.shape, launches) == ((1, 47, 2, 128), (3, 2, 128, 128), [])


def test_traced_calls_are_still_refused(device, launches):
    step, tensors = make_step("plain", device)
    needs_gradient = tensors | {"q": tensors["q"].clone().requires_grad_()}
    with pytest.raises(NotImplementedError, match="q requires a gradient"):
        torch.compile(step, backend="aot_eager")(needs_gradient | {"out": torch.empty_like(tensors["v"])})
    exported = torch.export.export(step, (tensors,)).module()
    with pytest.raises(NotImplementedError, match="q requires a gradient"):
        exported(needs_gradient)
    with pytest.raises(TypeError, match="k must have dtype"):
        exported(tensors | {"k": tensors["k"].half()})
    assert not launches


def test_eager_calls_skip_the_op(device, monkeypatch, launches):
    step, tensors = make_step("plain", device)
    monkeypatch.setattr(torch.ops.cula, "kda_prefill", None)
    with torch.inference_mode():
        step(tensors | {"A_log": torch.nn.Parameter(tensors["A_log"])})
    assert len(launches) == 1
