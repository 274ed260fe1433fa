"""A call that follows a similar one: only what is safe may be skipped."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import cula
from cula._api import shortcuts
from tests.accuracy import assert_same_bits
from tests.inputs import BOUNDED, make_inputs, run_prefill
from tests.operators import both_operators


def make_call(gate=BOUNDED):
    call = make_inputs(heads=2, gate=gate, offsets=[0, 2, 5], device="cpu")
    return call | {"out": torch.zeros_like(call["v"]), "final_state": torch.zeros_like(call["initial_state"])}


def misalign(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def count_plans(launches):
    return len({launch.plan for launch in launches})


CHANGES = {
    "other values": lambda call: {"v": -call["v"], "cu_seqlens": call["cu_seqlens"].new_tensor([0, 4, 5])},
    "a misaligned input": lambda call: {"k": misalign(call["k"])},
    "a misaligned buffer": lambda call: {"final_state": misalign(call["final_state"])},
    "other strides": lambda call: {"q": call["q"].transpose(1, 2).contiguous().transpose(1, 2)},
    "another dtype": lambda call: {"initial_state": call["initial_state"].bfloat16()},
    "another option": lambda call: {"scale": 0.5},
    "an unhashable option": lambda call: {"use_qk_l2norm_in_kernel": [True]},
    "an absent tensor": lambda call: {"initial_state": None},
    "new results": lambda call: {"out": None, "final_state": None},
    "out is v": lambda call: {"out": call["v"]},
    "out is a view of v": lambda call: {"out": call["v"][:]},
    "k is q": lambda call: {"k": call["q"]},
    "a state in place": lambda call: {"final_state": call["initial_state"]},
    "a state in place through a view": lambda call: {"final_state": call["initial_state"][:]},
    "a pool": lambda call: {"final_state": None, "state_indices": torch.tensor([1, 0])},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_earlier_calls_change_no_result(launches, change):
    def run(changed):
        call = make_call()
        return cula.kda_prefill(**call | (change(call) if changed else {}))

    expected = {}
    for changed in (False, True):
        shortcuts._shortcuts.clear()
        expected[changed] = run(changed)
    for first in (False, True):
        shortcuts._shortcuts.clear()
        for changed in (first, not first, first, not first):
            assert_same_bits(run(changed), expected[changed])


@pytest.mark.parametrize("name", ["other values", "new results", "k is q", "a state in place", "a pool"])
@both_operators
def test_a_repeated_call_is_planned_once(gate, launches, name):
    for call in (make_call(gate), make_call(gate)):
        run_prefill(**call | CHANGES[name](call))
    assert (len(launches), count_plans(launches)) == (2, 1)


def test_buffers_that_come_to_overlap_are_refused(launches):
    call = make_call()
    cula.kda_prefill(**call)
    out = call["final_state"].view(torch.bfloat16).flatten()[-call["v"].numel() :].view_as(call["v"])
    with pytest.raises(ValueError, match="both written"):
        cula.kda_prefill(**call | {"out": out})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("convert", [lambda x: torch.nested.nested_tensor([*x]), torch.Tensor.to_sparse])
@pytest.mark.parametrize("name", ["q", "k", "initial_state"])
def test_tensors_that_are_not_dense_are_refused(launches, name, convert):
    call = make_call()
    cula.kda_prefill(**call)
    with pytest.raises(TypeError, match=f"{name} must be a dense tensor"):
        cula.kda_prefill(**call | {name: convert(call[name])})


def test_only_written_tensors_get_a_new_version(launches):
    call = make_call()
    cula.kda_prefill(**call)
    before = {name: x._version for name, x in call.items() if torch.is_tensor(x)}
    cula.kda_prefill(**call)
    assert {name for name in before if call[name]._version != before[name]} == {"out", "final_state"}


def test_gradients_are_still_refused(launches):
    call = make_call()
    cula.kda_prefill(**call)
    call["g"].requires_grad_()
    with torch.no_grad():
        cula.kda_prefill(**call)
    with pytest.raises(NotImplementedError, match="g requires a gradient"):
        cula.kda_prefill(**call)


def test_a_tracer_still_sees_the_call(launches):
    call = make_call()
    cula.kda_prefill(**call)
    assert "cula.kda_prefill" in make_fx(lambda: cula.kda_prefill(**call))().code


def test_results_are_new_and_no_tensor_is_kept(launches):
    call = make_call() | {"out": None, "final_state": None}
    with torch.inference_mode():
        results = [x for _ in range(3) for x in cula.kda_prefill(**call)]
    assert len({x.data_ptr() for x in results}) == 6
    assert all(x.is_inference() for x in results)
    references = [weakref.ref(x) for x in (call["q"], *results)]
    del call, results
    assert all(reference() is None for reference in references)


def test_threads_share_tables_that_stay_small(launches, monkeypatch):
    monkeypatch.setattr(shortcuts, "_MOST_KEYS", 2)
    monkeypatch.setattr(shortcuts, "_MOST_PLACEMENTS", 2)
    monkeypatch.setattr(shortcuts, "_placements", set())
    calls = [make_call() | {"out": None, "final_state": None, "scale": 1.0 + index // 4} for index in range(16)]
    expected = [cula.kda_prefill(**call) for call in calls]
    assert 0 < len(shortcuts._shortcuts) <= 2 and 0 < len(shortcuts._placements) <= 2
    with ThreadPoolExecutor(4) as pool:
        for results, wanted in zip(pool.map(lambda call: cula.kda_prefill(**call), calls), expected, strict=True):
            assert_same_bits(results, wanted)
