"""Lightning's decays at their limits. The GPU's tests and the emulator's hold the kernels to the same checks."""

import math

import torch

from tests.accuracy import assert_same_bits
from tests.inputs import FIXED, make_inputs, offsets_of

# At 2.7 a chunk decays to the least normal fp32, and at 90 one token decays past it.
EXTREME = (0.0, 1e-7, 0.3, 2.7, 5.6, 50.0, 90.0, 3e38, math.inf)
WRONG = (-1e-6, -math.inf, math.nan)


def with_decays(decays, lengths, device="cuda", **options):
    inputs = make_inputs(None, len(decays), FIXED, offsets=offsets_of(lengths), device=device, **options)
    return inputs | {"decay": torch.tensor(decays, dtype=torch.float32, device=device)}


def check_wrong_decays(run, decays, length, device="cuda"):
    """`run(inputs, pool)` updates the pool and returns the output.

    The first sequence is real, the second empty and the third padding. Only the last head has a right decay.
    """
    inputs = with_decays([*decays, 0.01], [length, 0, 3], device)
    inputs["state_indices"] = torch.tensor([0, 1, -1], device=device)
    before = inputs.pop("initial_state")
    before[0] = 0
    pool, clean_pool = before.clone(), before.clone()
    o, clean_o = run(inputs, pool), run(inputs | {"decay": torch.full_like(inputs["decay"], 0.01)}, clean_pool)

    assert o[0, :length, :-1].isnan().all() and pool[0, :-1].isnan().all()
    assert clean_o.isfinite().all() and clean_pool.isfinite().all()
    assert_same_bits((o[:, :, -1], pool[:, -1]), (clean_o[:, :, -1], clean_pool[:, -1]))
    assert_same_bits(pool[1:], before[1:])
    assert not o[0, length:].any()
