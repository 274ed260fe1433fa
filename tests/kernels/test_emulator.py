"""The emulator itself: instructions that no kernel vouches for, and faults that are planted for it to find."""

import re

import numpy as np
import pytest

from tests.accuracy import check_kernel
from tests.emulator import ContractError, emulate
from tests.emulator.grid import Grid, Settings
from tests.emulator.host import Launch
from tests.emulator.memory import map_tensors
from tests.inputs import CHUNK, make_inputs

SEEDS = range(4)


def run_ptx(body, ctas=1, seed=0, rows=1, warps=1):
    """Runs a cluster of CTAs. Returns `rows` x 32 words, where %rd0 points at each thread's first."""
    words = np.arange(rows * 32, dtype=np.uint32)
    ptx = f""".entry toy(.param .u64 toy_param_0) {{
        ld.param.b64 %rd1, [toy_param_0];
        mov.u32 lane, %tid.x; mov.u32 rank, %cluster_ctarank; mov.u32 base, __dynamic_shmem__0;
        mad.lo.u32 thread, rank, 32, lane; mad.wide.u32 %rd0, thread, 4, %rd1; mad.lo.u32 own, lane, 4, base;
        {body}
        ret;\n}}\n"""
    launch = Launch("toy", (ctas, 1, 1), (32 * warps, 1, 1), (ctas, 1, 1), 512, False, [np.int64(words.ctypes.data)])
    Grid(ptx, launch, 32, map_tensors([(words.ctypes.data, words.nbytes)]), Settings.from_seed(seed, ctas)).run()
    return words.reshape(rows, 32).tolist()


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("div.s32 x, -7, 2", -3),
        ("rem.s32 x, -7, 2", -1),
        ("mul.hi.s32 x, -3, 0x40000000", -1),
        ("mul.hi.u32 x, -1, 16", 15),
        ("shr.s32 x, -8, 40", -1),
        ("shl.b32 x, 1, 32", 0),
        ("bfe.s32 x, 0x0F0, 4, 4", -1),
        ("bfe.u32 x, 0x1F0, 4, 4", 15),
        ("bfi.b32 x, 0x15, -1, 8, 4", 0xFFFFF5FF),
        ("prmt.b32 x, 0x83020100, 0x07060504, 0xB371", 0xFF830701),
        ("lop3.b32 x, 0xF0, 0xCC, 0xAA, 0x1A", 0x1A),
        ("shf.l.wrap.b32 x, 0x80000000, 1, 33", 3),
        ("shf.r.clamp.b32 x, 1, 7, 33", 7),
        ("clz.b32 x, 5", 29),
        ("cvt.s32.s8 x, 0x180", -128),
        ("cvt.rzi.s32.f32 x, -2.75", -2),
        ("cvt.rzi.s32.f32 x, 0f7F800000", 2**31 - 1),
        ("cvt.rn.bf16x2.f32 x, 0f3F808000, 0f3F818000", 0x3F803F82),
        ("fma.rn.bf16x2 x, 0x40003F80, 0x40404000, 0x3F803F80", 0x40E04040),
        ("fma.rn.f32 x, 0f3F800001, 0f3F7FFFFE, -1.0", 0xA8800000),
        ("ex2.approx.f32 x, -127.0", 0x00400000),
        ("ex2.approx.ftz.f32 x, -127.0", 0),
        ("rcp.approx.ftz.f32 x, 0f80400000", 0xFF800000),
        ("max.f32 x, 0f7FC00000, 1.0", 0x3F800000),
        ("setp.ne.f32 p, 0f7FC00000, 1.0; selp.b32 x, 1, 0, p", 0),
        ("setp.ltu.f32 p, 0f7FC00000, 1.0; selp.b32 x, 1, 0, p", 1),
        ("setp.lt.u32 p, lane, 3; vote.sync.ballot.b32 x, p, -1", 7),
        ("redux.sync.add.u32 x, lane, -1", 496),
        ("shfl.sync.up.b32 x, lane, 2, 0, -1", [0, 1, *range(30)]),
        ("shfl.sync.down.b32 x, lane, 1, 0x101F, -1", [*range(1, 16), 15, *range(17, 32), 31]),
    ],
)
def test_instructions(instruction, expected):
    (words,) = run_ptx(f"{instruction}; st.global.b32 [%rd0], x;")
    assert words == (np.broadcast_to(expected, 32) % 2**32).tolist()


def test_an_unknown_instruction_is_named():
    with pytest.raises(NotImplementedError, match=r"add\.rz\.f32 x, 1\.0, 1\.0"):
        run_ptx("add.rz.f32 x, 1.0, 1.0;")


def test_diverged_lanes_meet_again_wherever_their_code_lies():
    body = """
        mov.b32 x, 0; setp.lt.u32 p, lane, 16; @p bra COUNT;
        JOIN: shfl.sync.bfly.b32 x, x, 31, 31, -1; st.global.b32 [%rd0], x; ret;
        COUNT: add.u32 x, x, 1; setp.le.u32 p, x, lane; @p bra COUNT; bra JOIN;"""
    assert run_ptx(body) == [[0] * 16 + [*range(16, 0, -1)]]


def test_a_whole_cta_may_not_wait_for_one_barrier_in_two_places():
    body = "setp.lt.u32 p, lane, 32; @p bra FIRST; bar.sync 1, 64; ret; FIRST: bar.{} 1, 64;"
    run_ptx(body.format("arrive"), warps=2)
    with pytest.raises(ContractError, match="two places"):
        run_ptx(body.format("sync"), warps=2)


CLUSTER_SYNC = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
EXCHANGE = f"""
    setp.eq.u32 first, lane, 0; xor.b32 other, rank, 1; mapa.shared::cluster.u32 far, base, other;
    @first mbarrier.init.shared.b64 [base+256], 1; fence.mbarrier_init.release.cluster; {CLUSTER_SYNC}
    {{send}}
    WAIT: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [base+256], 0; @!p bra WAIT;
    ld.shared.b32 x, [own+128]; st.global.b32 [%rd0], x; {{leave}}"""
EXPECT = "@first mbarrier.arrive.expect_tx.release.cluster.shared::cluster.b64 _, [far+256], 128;"
BULK = f"""{EXPECT} st.shared.b32 [own], thread; fence.proxy.async; bar.warp.sync -1;
    @first cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [far+128], [base], 128, [far+256];"""
SENDS = {
    "a bulk copy": BULK,
    "st.async": f"""{EXPECT} mad.lo.u32 place, lane, 4, far;
        st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [place+128], thread, [far+256];""",
    "a store": """mad.lo.u32 place, lane, 4, far; st.shared::cluster.b32 [place+128], thread; bar.warp.sync -1;
        @first mbarrier.arrive.release.cluster.shared::cluster.b64 _, [far+256];""",
}


@pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)
def test_two_ctas_exchange_words(send):
    for seed in SEEDS:
        words = run_ptx(EXCHANGE.format(send=send, leave=CLUSTER_SYNC), ctas=2, seed=seed, rows=2)
        assert words == [[*range(32, 64)], [*range(32)]]


SOUND_EXCHANGE = EXCHANGE.format(send=BULK, leave=CLUSTER_SYNC)
BROKEN_EXCHANGES = {
    "an exit while a copy reads": (EXCHANGE.format(send=BULK, leave=""), "exited"),
    "no meeting after initialising": (SOUND_EXCHANGE.replace(CLUSTER_SYNC, "", 1), "race|no barrier is initialised"),
    "no proxy fence": (SOUND_EXCHANGE.replace("fence.proxy.async;", ""), "no proxy fence"),
    "a source that is overwritten": (
        SOUND_EXCHANGE.replace("ld.shared.b32 x, [own+128]", "st.shared.b32 [own], 0"),
        "race",
    ),
    "a local load from the other CTA": (SOUND_EXCHANGE.replace("x, [own+128]", "x, [far]"), "outside the launch's"),
    "a misaligned load": (SOUND_EXCHANGE.replace("x, [own+128]", "x, [own+130]"), "not aligned to 4"),
    "a store past the tensor": (SOUND_EXCHANGE.replace("[%rd0], x", "[%rd0+4], x"), "outside the tensors"),
}


@pytest.mark.parametrize(("body", "complaint"), BROKEN_EXCHANGES.values(), ids=BROKEN_EXCHANGES)
def test_a_broken_exchange_is_found_under_every_seed(body, complaint):
    for seed in SEEDS:
        with pytest.raises(ContractError, match=complaint):
            run_ptx(body, ctas=2, seed=seed, rows=2)


FAULTS = {
    "no warp barrier after blanking": (
        r"(?s)(st\.shared\.v4.{,400}?)bar\.warp\.sync -1;",
        r"\1",
        r"race.*st\.shared\.v4",
    ),
    "no proxy fence": (r"fence\.proxy\.async\S*;", "", "no proxy fence"),
    "no wait for a product": (r"wgmma\.wait_group\S* \d", "wgmma.wait_group.sync.aligned 9", "race"),
    "no wait for a store": (r"cp\.async\.bulk\.wait_group\S* 0;", "", "race|without waiting"),
    "no wait for the plan": (r"griddepcontrol\.wait;", "", "before griddepcontrol"),
    "a flag that is never raised": (r"(red\.release[^;]*, )1;", r"\g<1>0;", r"(?s)deadlock.*ld\.acquire"),
}


@pytest.mark.parametrize(("pattern", "replacement", "complaint"), FAULTS.values(), ids=FAULTS)
def test_a_fault_planted_in_prefill_is_found(pattern, replacement, complaint):
    inputs = make_inputs(4 * CHUNK - 3, heads=3, device="cpu")
    with emulate(edit=lambda ptx: re.sub(pattern, replacement, ptx)), pytest.raises(ContractError, match=complaint):
        check_kernel(inputs, splits=[False])
