"""Inline PTX, and the scalar and warp instructions that the kernels use.

A `Pair` is two 16-bit floats in one register. A fragment is a list of registers in the layout of `mma.sync`: lane
4 * g + t holds row g and columns 2t and 2t + 1 of each 8 x 8 block, and blocks run down 16 rows, then across.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm

Pair: TypeAlias = Int32

WARP = 32
WARPGROUP = 4 * WARP
LOG2_E = 1.4426950408889634

_CONSTRAINTS = {Int32: "r", Int64: "l", Float32: "f"}


def asm(text: str, results: Sequence[Any] = (), *operands: Any, tied: Sequence[Any] = (), pure: bool = False) -> list:
    """Emits `text`, in which $0, $1, ... are the results, then the tied registers, then the operands.

    Tied registers are read and written. Returns the results, then the tied registers' new values. Statements keep
    their order among themselves and among memory accesses unless they are `pure`.
    """
    types: list[Any] = [*results, *map(type, tied)]
    constraints = [
        *(f"={_CONSTRAINTS[kind]}" for kind in types),
        *(_CONSTRAINTS[type(operand)] for operand in operands),
        *(str(len(results) + index) for index in range(len(tied))),
        *(() if pure else ("~{memory}",)),
    ]
    ir_types = [kind.mlir_type for kind in types]
    result_type = llvm.StructType.get_literal(ir_types) if len(types) > 1 else next(iter(ir_types), None)
    values = [value.ir_value() for value in (*operands, *tied)]
    result = llvm.inline_asm(result_type, values, text, ",".join(constraints), has_side_effects=not pure)
    if len(types) <= 1:
        return [kind(result) for kind in types]
    return [kind(llvm.extractvalue(kind.mlir_type, result, [index])) for index, kind in enumerate(types)]


def registers(first: int, count: int) -> str:
    """The vector operand {$first, ...} of an `asm` statement."""
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def fragment_offsets(columns: int) -> list[tuple[int, int]]:
    """The row and the column of each register of a fragment, from those of the lane's first."""
    return [(8 * (index // 2 % 2), 8 * (index // 4) + index % 2) for index in range(columns // 2)]


def plus(a: Sequence[Float32], b: Sequence[Float32]) -> list[Float32]:
    return [x + y for x, y in zip(a, b, strict=True)]


def scale_all(values: Sequence[Float32], factor: Float32 | float) -> list[Float32]:
    return [value * factor for value in values]


def pin(values: Sequence[Any]) -> list:
    """The same values, but the compiler moves neither their making nor their use across this point."""
    return asm("", tied=values)


def divide_schedule() -> None:
    """A branch that is never taken. Unlike `pin`, it also keeps ptxas from moving instructions across."""
    text = """{
        .reg .pred none;
        .reg .b32 lanes;
        AGAIN: activemask.b32 lanes;
        setp.eq.s32 none, lanes, 0;
        @none bra AGAIN;
    }"""
    asm(text)


def _compute(text: str, result: type, *operands: Any) -> Any:
    return asm(text, [result], *operands, pure=True)[0]


def select(condition: Boolean, if_true: Any, if_false: Any) -> Any:
    """Chooses without a branch, among scalars or, item by item, among lists. A Python number takes the other's type."""
    if isinstance(if_true, list):
        return [select(condition, *items) for items in zip(if_true, if_false, strict=True)]
    kind = next((type(value) for value in (if_true, if_false) if type(value) in _CONSTRAINTS), Int32)
    return kind(arith.select(Boolean(condition).ir_value(), kind(if_true).ir_value(), kind(if_false).ir_value()))


def minimum(a: Any, b: Any) -> Any:
    return select(a < b, a, b)


def maximum(a: Any, b: Any) -> Any:
    return select(a > b, a, b)


def divide(a: Any, b: Any) -> Any:
    """a // b for a >= 0 and b > 0, without the corrections that signs need."""
    kind = Int64 if Int64 in (type(a), type(b)) else Int32
    return kind(arith.divui(kind(a).ir_value(), kind(b).ir_value()))


def divide_up(a: Any, b: Any) -> Any:
    return divide(a + (b - 1), b)


def fma(a: Any, b: Any, c: Any) -> Float32:
    return _compute("fma.rn.f32 $0, $1, $2, $3;", Float32, Float32(a), Float32(b), Float32(c))


def fmax(a: Float32, b: Any) -> Float32:
    """The larger, or NaN if either is."""
    return _compute("max.NaN.f32 $0, $1, $2;", Float32, a, Float32(b))


def fmin(a: Float32, b: Float32) -> Float32:
    return _compute("min.f32 $0, $1, $2;", Float32, a, b)


def absolute(x: Float32) -> Float32:
    return _compute("abs.f32 $0, $1;", Float32, x)


def exp2(x: Float32) -> Float32:
    return _compute("ex2.approx.ftz.f32 $0, $1;", Float32, x)


def reciprocal(x: Float32) -> Float32:
    return _compute("rcp.approx.ftz.f32 $0, $1;", Float32, x)


def rsqrt(x: Float32) -> Float32:
    return _compute("rsqrt.approx.ftz.f32 $0, $1;", Float32, x)


def as_float(bits: Int32) -> Float32:
    return Float32(llvm.bitcast(ir.F32Type.get(), bits.ir_value()))


def as_bits(x: Float32) -> Int32:
    return Int32(llvm.bitcast(Int32.mlir_type, x.ir_value()))


def pack(values: Sequence[Float32], dtype: str = "bf16") -> list[Pair]:
    """Rounds neighbours into pairs. This turns an accumulator fragment into an A operand."""
    lows, highs = values[::2], values[1::2]
    text = f"cvt.rn.{dtype}x2.f32 $0, $2, $1;"
    return [_compute(text, Pair, Float32(low), Float32(high)) for low, high in zip(lows, highs, strict=True)]


def unpack(pairs: Sequence[Pair]) -> list[Float32]:
    """Widens pairs of bf16."""
    return [as_float(bits) for pair in pairs for bits in (pair << 16, pair & -0x10000)]


def pack_two_terms(values: Sequence[Float32]) -> tuple[list[Pair], list[Pair]]:
    """Splits values into a bf16 and its bf16 remainder, which together hold 16 bits."""
    leading = pack(values)
    return leading, pack([value - rounded for value, rounded in zip(values, unpack(leading), strict=True)])


def multiply_pairs(a: Sequence[Pair], b: Sequence[Pair]) -> list[Pair]:
    return [_compute("mul.rn.bf16x2 $0, $1, $2;", Pair, x, y) for x, y in zip(a, b, strict=True)]


def thread_index() -> Int32:
    return Int32(cute.arch.thread_idx()[0])


def block_index() -> Int32:
    return Int32(cute.arch.block_idx()[0])


def lane_index() -> Int32:
    return thread_index() & (WARP - 1)


def warp_index() -> Int32:
    """In a form that the compiler knows to be the same across the warp."""
    return Int32(cute.arch.make_warp_uniform(thread_index() >> 5))


def shuffle(value: Any, lane: Any, own_bits: int = 0) -> Any:
    """Reads `value` from `lane`, with the `own_bits` of that number taken from this lane's."""
    return asm(f"shfl.sync.idx.b32 $0, $1, $2, {own_bits << 8 | 31}, -1;", [type(value)], value, Int32(lane))[0]


def opaque_thread_index() -> Int32:
    """What is worked out from this stays in its loop. ptxas would move it out, and then spill it."""
    return shuffle(thread_index(), lane_index())


def shuffle_across(value: Any, distance: int) -> Any:
    """Swaps values between lanes whose numbers differ in the bit `distance`."""
    return asm(f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;", [type(value)], value)[0]


def sum_across(values: Sequence[Float32], lanes: int = WARP, spacing: int = 1) -> list[Float32]:
    """Sums each value over groups of `lanes` lanes that lie `spacing` apart. All of a group get the same bits."""
    for step in range(lanes.bit_length() - 1):
        values = [value + shuffle_across(value, spacing << step) for value in values]
    return list(values)


def transpose_block(block: Pair) -> Pair:
    """Transposes an 8 x 8 block of 16-bit values across the warp."""
    return asm("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", [Pair], block)[0]


def wait_for_previous_kernel() -> None:
    """Under a programmatic launch a kernel starts early, and must call this before it uses what is in flux."""
    asm("griddepcontrol.wait;")


def let_next_kernel_start() -> None:
    asm("griddepcontrol.launch_dependents;")
