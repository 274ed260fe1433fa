"""The compiled kernels' results under the emulator, which also finds their races and stray accesses."""

import pytest
import torch

from cula._plan.arguments import StateKind
from cula._plan.scratch import SHORTEST_WORTH_SPLITTING
from tests.accuracy import assert_accurate, assert_same_bits, check_kernel, run_kernel, run_reference
from tests.emulator import emulate
from tests.inputs import BOUNDED, CHUNK, GIVEN, PER_TOKEN, make_inputs, set_log_decay
from tests.kernels.contracts import ContractError
from tests.kernels.host_plan import plan_and_walk
from tests.steps import add_layer, check_step, make_step, with_indices

BACK_ENDS = {"wgmma": {}, "warp": {"mma": "warp"}, "sm_120a": {"arch": "sm_120a"}}
for_each_back_end = pytest.mark.parametrize("device", BACK_ENDS.values(), ids=BACK_ENDS)


def inputs_of(tokens=None, heads=1, gate=BOUNDED, **options):
    return make_inputs(tokens, heads, gate, device="cpu", **options)


@for_each_back_end
def test_ragged_tails_beside_nan(device):
    inputs = inputs_of(150, offsets=[3, 4, 4, 41, 112, 140])
    expected = run_reference(inputs)
    for name in PER_TOKEN:
        inputs[name][:, :3] = inputs[name][:, 140:] = torch.nan
    with emulate(sms=5, **device):
        clean = run_kernel(inputs)
        assert_accurate(clean, expected, inputs["cu_seqlens"])
        for name in PER_TOKEN:
            inputs[name][:, 41:112] = torch.nan
        beside = run_kernel(inputs)
    others = [*range(41), *range(112, 150)]
    assert_same_bits((beside.o[:, others], beside.state[[0, 1, 2, 4]]), (clean.o[:, others], clean.state[[0, 1, 2, 4]]))


@for_each_back_end
def test_splitting_into_four_segments_or_more(device):
    tokens = 16 * CHUNK + 7
    assert sum(len(chunks) > 0 for chunks in plan_and_walk([0, tokens], 1, ctas=8, split=True).prescan) >= 2
    inputs = inputs_of(offsets=[0, tokens])
    set_log_decay(inputs, BOUNDED, -1e-3)
    with emulate(sms=8, seed=2, **device):
        check_kernel(inputs, splits=[True])


@pytest.mark.parametrize(
    ("sms", "heads", "offsets"),
    [(3, 1, [0, 39 * CHUNK + 7]), (8, 2, [0, 8 * CHUNK, 31 * CHUNK + 7])],
    ids=["four strips", "two strips, beside a split with no map"],
)
def test_merging_in_bands(sms, heads, offsets):
    assert len(plan_and_walk(offsets, heads, ctas=sms, split=True).prescan) >= 2 * heads
    inputs = inputs_of(heads=heads, offsets=offsets)
    set_log_decay(inputs, BOUNDED, -1e-3)
    with emulate(sms=sms, seed=sms):
        check_kernel(inputs, splits=[True])


def test_short_sequences_do_not_wait_for_the_plan():
    inputs = inputs_of(SHORTEST_WORTH_SPLITTING, offsets=[0, 40, 75])
    with emulate(sms=2):
        unplanned = check_kernel(inputs, splits=[False])
    # Of the four CTAs, the one that waits has no job. Without its wait, nothing but the order of the ends is wrong.
    never_waiting = emulate(sms=2, edit=lambda ptx: ptx.replace("griddepcontrol.wait;", ""))
    with never_waiting, pytest.raises(ContractError, match="may end before"):
        run_kernel(inputs, "auto")
    with emulate(sms=2) as launches:
        assert_same_bits([run_kernel(inputs, "auto")], unplanned)
    assert len(launches) == 2


@for_each_back_end
def test_neither_a_handoff_nor_the_schedule_changes_a_bit(device):
    tokens = 5 * CHUNK - 3
    assert StateKind.HANDOFF in plan_and_walk([0, tokens], 3, ctas=2, split=False).main[1]["source_kind"]
    inputs = inputs_of(heads=3, qk_heads=1, offsets=[0, tokens])
    with emulate(sms=2, seed=0, **device):
        levelled = check_kernel(inputs, splits=[False])
    with emulate(sms=3, seed=1, **device):
        assert_same_bits([run_kernel(inputs, False)], levelled)


@for_each_back_end
def test_steep_gates(device):
    gate = GIVEN._replace(dtype=torch.float32)
    inputs = inputs_of(3 * CHUNK + 9, gate=gate)
    inputs["g"][:, 40:64] *= 300
    inputs["g"][:, 70, :, ::3] = inputs["g"][:, 100] = -2000
    with emulate(seed=3, **device):
        check_kernel(inputs, splits=[False])


@pytest.mark.parametrize(("dtype", "v_first"), [(torch.float32, False), (torch.bfloat16, True)])
def test_pool_and_checkpoints(dtype, v_first):
    inputs = inputs_of(offsets=[0, 70, 75, 345])
    inputs |= {
        "initial_state": inputs["initial_state"].to(dtype),
        "state_indices": torch.tensor([2, -1, 0]),
        "has_initial_state": torch.tensor([False, True, True]),
        "checkpoint_offsets": torch.tensor([32, 0, 160]),
        "state_v_first": v_first,
    }
    with emulate(sms=4, seed=4):
        check_kernel(inputs, splits=[True])


@pytest.mark.parametrize("sms", [2, 32], ids=["halves", "quarters"])
@pytest.mark.parametrize("layer", [False, True], ids=["bare", "layer"])
def test_decode_and_verify(layer, sms):
    def dress(step):
        return add_layer(step, "vllm", spare_columns=2, bias=True) if layer else step

    with emulate(sms=sms, seed=sms):
        check_step(dress(make_step(batch=1, tokens=7, qk_heads=1, offsets=[0, 1, 1, 6], device="cpu")))
        step = dress(make_step(batch=3, tokens=3, heads=1, slots=8, device="cpu"))
        check_step(with_indices(step, [[0, 1, 2], [5, -1, 3], [-1, 6, 7]], accepted=[1, 3, 1]))
