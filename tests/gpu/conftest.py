import inspect

import pytest
import torch

from tests.inputs import GATES


@pytest.fixture(params=GATES, ids=str)
def gate(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["unsplit", "split"])
def split(request):
    return request.param


@pytest.fixture
def fla_chunk_kda(monkeypatch):
    """FLA's function, which is slow to import. It is not autotuned, and forgets `enable()` after the test."""
    from fla import backends
    from fla.ops.kda import chunk_kda
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd
    from triton.runtime.autotuner import Autotuner

    prune_configs = Autotuner.prune_configs
    monkeypatch.setattr(Autotuner, "prune_configs", lambda *arguments: list(prune_configs(*arguments))[:1])
    for function in (chunk_kda, fused_recurrent_kda_fwd):
        registry = backends._function_registries[inspect.unwrap(function)]
        monkeypatch.setattr(registry, "_backends", dict(registry._backends))
        monkeypatch.setattr(registry, "_logged", set())
    return chunk_kda


@pytest.fixture(scope="session", autouse=True)
def one_host_thread():
    """The host's tensors here are small, and the thread pools of parallel test workers only get in each other's way."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def share_gpu_memory():
    """Parallel test workers share the GPU, so none keeps much memory cached."""
    yield
    if torch.cuda.memory_reserved() > 6 * 2**30:
        torch.cuda.empty_cache()
