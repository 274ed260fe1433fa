"""KDA, as the pipeline sees it."""

import dataclasses
import functools

from cutlass import BFloat16, Float32

from cula._blocks.planner import Costs
from cula._kernels.prefill.context import Rule
from cula._kernels.prefill.kda.advance import advance
from cula._kernels.prefill.kda.merge import merge_band
from cula._kernels.prefill.kda.prepare import load_channel_gate, prepare, store_betas
from cula._kernels.prefill.kda.prescan import list_sweeps
from cula._kernels.prefill.kda.stage import STATE_SHIFT, lay_out_ring
from cula._kernels.prefill.ring import first_that_fits
from cula._plan.spec import Mma, PrefillSpec

# Measured on an H100.
_ONE_SWEEP = Costs(alone=1780, crowded=2000, prescan=2100, merge_step=950, split_setup=13500)
_TWO_SWEEPS = dataclasses.replace(_ONE_SWEEP, prescan=3300)


def kda_rule(spec: PrefillSpec) -> Rule:
    layouts = (lay_out_ring(stages, spec.steep) for stages in (5, 2))
    asynchronous = spec.mma is Mma.WARPGROUP
    # B and F in one sweep prepare each chunk once. `mma.sync`'s operands would not leave them the registers.
    side_by_side = asynchronous
    return Rule(
        spec=spec,
        layout=first_that_fits(spec.arch, layouts),
        costs=_ONE_SWEEP if side_by_side else _TWO_SWEEPS,
        gate_dtype=Float32 if spec.gate_bytes == 4 else BFloat16,
        state_shift=STATE_SHIFT,
        # The state needs 160 registers when `wgmma` holds a whole snapshot and both products, and otherwise 152.
        preparer_registers=96 if asynchronous else 104,
        load_head=functools.partial(load_channel_gate, spec.gate),
        store_betas=store_betas,
        prepare=prepare,
        advance=advance,
        sweeps=list_sweeps(side_by_side),
        prescan_preparer_registers=80 if side_by_side else 104,
        merge_band=merge_band,
    )
