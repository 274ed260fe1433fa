"""Synchronisation: mbarriers and named barriers within a CTA, flags between CTAs."""

from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64

from cula._device.ptx import WARP, asm

BARRIER_BYTES = 8


def _from_one_lane(instruction: str) -> str:
    return f"{{ .reg .pred one; bar.warp.sync -1; elect.sync _|one, -1; @one {instruction} }}"


@dataclass(frozen=True)
class Barrier:
    """An mbarrier on which whole warps arrive."""

    address: Int32

    def initialize(self, warps: int) -> None:
        asm(f"mbarrier.init.shared.b64 [$0], {warps * WARP};", (), self.address)

    def arrive(self) -> None:
        """Every lane arrives for itself, which costs no more than electing one, and which racecheck can follow."""
        asm("mbarrier.arrive.shared.b64 _, [$0];", (), self.address)

    def expect(self, size: int) -> None:
        """Holds the current phase open until TMA has delivered `size` more bytes. Call it before arriving."""
        asm(_from_one_lane(f"mbarrier.expect_tx.relaxed.cta.shared.b64 [$0], {size};"), (), self.address)

    def wait(self, parity: Int32) -> None:
        """Returns once the phase of that parity is over."""
        text = """{
            .reg .pred done;
            WAIT: mbarrier.try_wait.parity.shared.b64 done, [$0], $1, 10000000;
            @!done bra WAIT;
        }"""
        asm(text, (), self.address, Int32(parity))


@dataclass(frozen=True)
class NamedBarrier:
    index: Int32 | int
    threads: int

    def sync(self) -> None:
        asm(f"bar.sync $0, {self.threads};", (), Int32(self.index))

    def arrive(self) -> None:
        asm(f"bar.arrive $0, {self.threads};", (), Int32(self.index))

    def sync_any(self, vote: Boolean) -> Boolean:
        """Also tells each thread whether any voted yes."""
        text = f"""{{
            .reg .pred vote;
            setp.ne.s32 vote, $2, 0;
            bar.red.or.pred vote, $1, {self.threads}, vote;
            selp.s32 $0, 1, 0, vote;
        }}"""
        return asm(text, [Int32], Int32(self.index), Int32(vote))[0] != 0


def sync_warp() -> None:
    asm("bar.warp.sync -1;")


def fence_async_proxy() -> None:
    """Orders this thread's shared-memory accesses before those of TMA and `wgmma` that a barrier then lets start."""
    asm("fence.proxy.async.shared::cta;")


def raise_flag(address: Int64) -> None:
    """Adds this warp to a counter in global memory, publishing what its lanes have written to other CTAs."""
    asm(_from_one_lane("red.release.gpu.global.add.s32 [$0], 1;"), (), address)


def await_flag(address: Int64, warps: Int32 | int) -> None:
    text = """{
        .reg .pred done;
        .reg .s32 count;
        WAIT: ld.acquire.gpu.global.s32 count, [$0];
        setp.ge.s32 done, count, $1;
        @!done bra WAIT;
    }"""
    asm(text, (), address, Int32(warps))


def take_ticket(address: Int64) -> Int32:
    """Numbers the calling warps in the order in which they get here."""
    text = """{
        .reg .pred first;
        mov.s32 $0, %laneid;
        setp.eq.s32 first, $0, 0;
        @first atom.relaxed.gpu.global.add.s32 $0, [$1], 1;
        shfl.sync.idx.b32 $0, $0, 0, 31, -1;
    }"""
    return asm(text, [Int32], address)[0]
