"""The plan kernel's team, which shares its work among lanes, must choose as the one thread of test_plan.py does."""

import random

import pytest
import torch

import cula
from cula._blocks.tables import Summary
from cula._launch import prefill
from cula._plan.scratch import lay_out
from tests.emulator import emulate
from tests.emulator.grid import Grid
from tests.inputs import HEAD_SIZE, offsets_of
from tests.kernels.host_plan import plan_and_walk

SMS = 132


def count_prescans_in_emulator(offsets, heads, split, monkeypatch):
    x = torch.empty(1, offsets[-1], heads, HEAD_SIZE, dtype=torch.bfloat16)
    gate = {"A_log": torch.zeros(heads), "dt_bias": torch.zeros(heads * HEAD_SIZE)}
    run, scratch = Grid.run, []
    monkeypatch.setattr(Grid, "run", lambda grid: run(grid) if len(launches) == 1 else None)
    with emulate(sms=SMS) as launches, monkeypatch.context() as patch:
        allocate = prefill.allocate
        patch.setattr(prefill, "allocate", lambda *layout: scratch.append(allocate(*layout)) or scratch[-1])
        cula.kda_prefill(x, x, x, x, x[..., 0], **gate, cu_seqlens=torch.tensor(offsets), use_intracard_cp=split)
    words = scratch[0][lay_out(0, len(offsets) - 1, SMS, SMS).summary :].view(torch.int32)
    return words[Summary._fields.index("prescans")].item()


@pytest.mark.parametrize("split", ["auto", True])
@pytest.mark.parametrize("sequences", [1, 2, 3, 7, 20, 45])
def test_the_team_splits_as_one_thread_does(sequences, split, monkeypatch):
    rng = random.Random(sequences)
    heads = rng.randint(1, 2)
    lengths = [rng.randint(1, 1500) for _ in range(sequences)]
    lengths[rng.randrange(sequences)] = rng.randint(2000, 6000)
    offsets = offsets_of(lengths)
    expected = len(plan_and_walk(offsets, heads, ctas=SMS, split=split is True or None).prescan)
    assert expected > 0
    assert count_prescans_in_emulator(offsets, heads, split, monkeypatch) == expected
