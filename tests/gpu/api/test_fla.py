"""cula beside FLA."""

import importlib
import inspect
import logging
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import cula
from cula._api.fla_arguments import translate_fused_recurrent_kda_fwd
from tests.accuracy import assert_same_bits, relative_error
from tests.gpu.api.examples import run_example
from tests.inputs import BOUNDED, GIVEN, SOFTPLUS, make_inputs
from tests.steps import make_step, run_step, with_indices

# Each side is within about 0.006 of the recurrence.
TOLERANCE = 0.015


@pytest.fixture
def fla_kernels_stubbed(fla_chunk_kda, monkeypatch):
    function = importlib.import_module("fla.ops.kda.chunk").ChunkKDAFunction
    monkeypatch.setattr(function, "apply", lambda *arguments: "ran on FLA")


@pytest.fixture
def fla_recurrent(fla_chunk_kda):
    return importlib.import_module("fla.ops.kda.fused_recurrent")


def fla_call(gate, device):
    """Calls differ in the gate alone, so that they share FLA's other kernels."""
    inputs = make_inputs(heads=4, qk_heads=2, gate=gate, offsets=[0, 70, 71, 200], device=device)
    inputs["cu_seqlens"] = inputs["cu_seqlens"].long()
    if gate is not GIVEN:
        inputs["A_log"] = torch.linspace(-0.5, 0.5, 4, device=device)
    return inputs | {
        "use_gate_in_kernel": gate is not GIVEN,
        "use_qk_l2norm_in_kernel": True,
        "output_final_state": True,
    }


def describe_parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_the_drop_ins_have_flas_signatures(fla_chunk_kda, fla_recurrent):
    assert describe_parameters(cula.chunk_kda) == describe_parameters(fla_chunk_kda)
    assert describe_parameters(cula.fused_recurrent_kda) == describe_parameters(fla_recurrent.fused_recurrent_kda)
    inner = describe_parameters(fla_recurrent.fused_recurrent_kda_fwd)[:-1]
    assert describe_parameters(translate_fused_recurrent_kda_fwd)[: len(inner)] == inner


@pytest.mark.gpu
@pytest.mark.parametrize("gate", [BOUNDED, SOFTPLUS, GIVEN], ids=str)
def test_chunk_kda_agrees_with_flas(fla_chunk_kda, launches, gate):
    call = fla_call(gate, "cuda")
    expected = fla_chunk_kda(**call)
    assert not launches
    for actual, theirs in zip(cula.chunk_kda(**call), expected, strict=True):
        assert (actual.shape, actual.dtype) == (theirs.shape, theirs.dtype)
        assert relative_error(actual, theirs.double()) < TOLERANCE


@pytest.mark.gpu
def test_flas_layer_runs_these_kernels_and_keeps_its_output(fla_chunk_kda, launches, monkeypatch):
    example = run_example("An FLA or Hugging Face model")
    assert len(launches) == 1
    monkeypatch.setenv("FLA_CULA", "0")
    with torch.no_grad():
        expected = example["layer"](example["x"])[0]
    assert len(launches) == 1
    assert relative_error(example["y"], expected.double()) < TOLERANCE


def test_enable_serves_chunk_kda_ahead_of_flash_kda(device, fla_chunk_kda, fla_kernels_stubbed, monkeypatch):
    from fla.ops.kda.backends.flash_kda import FlashKDABackend

    monkeypatch.setattr(FlashKDABackend, "is_available", lambda self: True)
    monkeypatch.setattr(FlashKDABackend, "verify", lambda *arguments, **keywords: (True, None))
    monkeypatch.setattr(FlashKDABackend, "chunk_kda", lambda *arguments, **keywords: "ran on FlashKDA")
    call = fla_call(BOUNDED, device)
    assert fla_chunk_kda(**call) == "ran on FlashKDA"
    cula.integrations.fla.enable()
    cula.integrations.fla.enable()
    assert_same_bits(fla_chunk_kda(call.pop("q"), **call), cula.chunk_kda(**fla_call(BOUNDED, device)))


def shard_of(call):
    context = SimpleNamespace(cu_seqlens=call["cu_seqlens"], cu_seqlens_cpu=None)
    return {"cp_context": context, "initial_state": None, "output_final_state": False}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda call: {"v": call["v"].half()}, "v must have dtype torch.bfloat16"),
        (lambda call: {"v": call["v"][..., :64]}, "q and v must have head size 128"),
        (lambda call: {"unheard_of": 1}, "chunk_kda() got an unexpected keyword argument 'unheard_of'"),
        (shard_of, "cp_context must be None or come from"),
    ],
    ids=["dtype", "head size", "keyword", "shard"],
)
def test_enable_declines_with_a_reason(device, fla_chunk_kda, fla_kernels_stubbed, caplog, change, reason):
    cula.integrations.fla.enable()
    call = fla_call(BOUNDED, device)
    with caplog.at_level(logging.INFO, "fla.backends"):
        assert fla_chunk_kda(**call | change(call)) == "ran on FLA"
    assert f"cula rejected: {reason}" in caplog.text


def verify_call(device):
    """A step, and the same with the keywords of FLA's inner function."""
    step = with_indices(make_step(tokens=3, slots=6, device=device), [[5, 1, 2], [3, 4, 0]], [3, 2])
    names = {"state": "initial_state", "state_indices": "ssm_state_indices"}
    call = {names.get(name, name): x for name, x in step.items()} | {"initial_state": step["state"].clone()}
    return step, call | {"use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True, "state_v_first": True}


@pytest.mark.gpu
def test_verify_agrees_with_flas(fla_recurrent):
    step, call = verify_call("cuda")
    out, buffers = run_step(step)
    for actual, theirs in zip((out, buffers["state"]), fla_recurrent.fused_recurrent_kda_fwd(**call), strict=True):
        assert relative_error(actual, theirs.double()) < TOLERANCE


def test_enable_serves_decode(device, fla_recurrent):
    cula.integrations.fla.enable()
    step, call = verify_call(device)
    out, buffers = run_step(step)
    served = fla_recurrent.fused_recurrent_kda_fwd(**call)
    assert served[1] is call["initial_state"]
    assert_same_bits(served, (out, buffers["state"]))
    call = fla_call(SOFTPLUS, device)
    assert_same_bits(fla_recurrent.fused_recurrent_kda(**call), cula.fused_recurrent_kda(**call))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda call: {"inplace_final_state": False, "output_final_state": True}, "ssm_state_indices with output_"),
        (lambda call: {"ssm_state_indices": call["ssm_state_indices"][:, 0]}, "ssm_state_indices must have shape"),
        (lambda call: {"beta": call["g"]}, "beta must have shape"),
    ],
    ids=["new states", "one slot", "beta for each channel"],
)
def test_enable_declines_decode_with_a_reason(device, fla_recurrent, decodes, monkeypatch, caplog, change, reason):
    monkeypatch.setattr(fla_recurrent, "fused_recurrent_kda_fwd_kernel", mock.MagicMock())
    cula.integrations.fla.enable()
    _, call = verify_call(device)
    with caplog.at_level(logging.INFO, "fla.backends"):
        fla_recurrent.fused_recurrent_kda_fwd(**call | change(call))
    assert f"cula rejected: {reason}" in caplog.text
    assert not decodes.launches


def test_enable_raises_if_dispatch_is_off(fla_chunk_kda, monkeypatch):
    monkeypatch.setattr("fla.backends._DISPATCH_DISABLED", True)
    with pytest.raises(RuntimeError, match="FLA_DISABLE_BACKEND_DISPATCH"):
        cula.integrations.fla.enable()


def test_enable_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)
    with pytest.raises(ImportError, match="needs flash-linear-attention"):
        cula.integrations.fla.enable()
