"""Matrix moves and products. A register holds an 8 x 8 block of 16-bit items, in the lanes' order."""

import functools

import numpy as np

from tests.emulator.asynchrony import start_grouped
from tests.emulator.floats import decode
from tests.emulator.memory import RANK_SHIFT, swizzle
from tests.emulator.program import Flow, translates
from tests.emulator.warp import ALL
from tests.kernels.contracts import ContractError

_BLOCKS = r"\.sync\.aligned(?P<shape>(?:\.m8n8|\.x[124]|\.trans)+)(?:\.shared(?:::cta)?)?\.b16"
_TYPES = r"\.f32\.(?P<kind>bf16|f16)\.(?P=kind)"


def _transpose(registers):
    return np.ascontiguousarray(registers).view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2).reshape(-1, 64).view("u4")


@translates(rf"(?P<name>ld|st)matrix{_BLOCKS}", Flow.COLLECTIVE)
def move_blocks(*operands, name, shape):
    rows, place = operands if name == "ld" else operands[::-1]
    addressing, arrange = slice(8 * len(rows)), _transpose if "trans" in shape else np.asarray

    def step(warp, lanes):
        warp.require()
        actor, addresses = warp.actor(addressing), warp.address("shared", place, addressing)
        if name == "ld":
            warp.registers["u32"][rows] = arrange(warp.cta.shared.read(actor, addresses, 4, 4).reshape(len(rows), -1))
        else:
            warp.cta.shared.write(actor, addresses, arrange(warp.registers["u32"][rows]).reshape(-1, 4))

    return step


@translates(r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16", Flow.COLLECTIVE)
def transpose_block(result, source):
    def step(warp, lanes):
        warp.require()
        warp.registers["u32"][result] = _transpose(warp.registers["u32"][source])[0]

    return step


def _read_fragment(warp, rows, kind, height):
    """As a matrix of that many rows, down which the blocks run first."""
    blocks = decode(kind, warp.registers["u32"][rows]).reshape(-1, height, 8)
    return blocks.swapaxes(0, 1).reshape(height, -1)


def _accumulate(warp, results, a, b, addends):
    """Adds A Bᵀ for 16 rows. Like the tensor cores, it rounds towards zero, though only once."""
    total = (a.astype(np.float64) @ b.T).reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(len(results), -1)
    if addends:
        total += warp.registers["f32"][addends]
    warp.registers["f32"][results] = (total.view(np.int64) & -(1 << 29)).view(np.float64)


@translates(rf"mma\.sync\.aligned\.m16n8k(?:8|16)\.row\.col{_TYPES}\.f32", Flow.COLLECTIVE)
def multiply(results, a, b, addends, *, kind):
    def step(warp, lanes):
        warp.require()
        _accumulate(warp, results, _read_fragment(warp, a, kind, 16), _read_fragment(warp, b, kind, 8), addends)

    return step


@functools.lru_cache(maxsize=4096)
def _locate_units(descriptor, first, count, transposed):
    """The addresses of the 16-byte units of `count` rows, each 32 bytes deep, in the order of their major dimension."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = (16, 128, 64, 32)[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise NotImplementedError("not emulated: a matrix descriptor's base offset")
    if transposed:
        depth, unit = np.arange(16)[:, None], np.arange(first // 8, (first + count) // 8)
        across, down = (stride, leading) if width == 16 else (leading, stride)
        offsets = unit * 16 // width * across + unit * 16 % width + depth // 8 * down + depth % 8 * width
    else:
        row, unit = np.arange(first, first + count)[:, None], np.arange(2)
        offsets = row // 8 * stride + row % 8 * width + unit * (leading if width == 16 else 16)
    return swizzle(start + offsets.ravel(), width)


@translates(rf"wgmma\.mma_async\.sync\.aligned\.m64n(?P<width>\d+)k(?:8|16){_TYPES}", Flow.COLLECTIVE)
def multiply_async(results, a, b, keeps, a_sign, b_sign, *transposes, width, kind):
    """Each warp computes its own 16 rows, and its wait says nothing of the other three."""

    def locate(warp, row, first, count, transposes):
        transposed = any(warp.uniform(flag) for flag in transposes)
        units = _locate_units(warp.uniform(row, ALL, "u64"), first, count, transposed) + (warp.cta.rank << RANK_SHIFT)

        def read(actor):
            items = decode(kind, warp.cta.shared.read(actor, units, 4, 4))
            return items.reshape(-1, count).T if transposed else items.reshape(count, -1)

        return read

    def step(warp, lanes):
        warp.require()
        if len(results) * 2 != int(width):
            raise ContractError(f"{len(results)} registers do not hold {width} columns")
        addends = results if warp.uniform(keeps, ALL, "u8") else None
        sign = warp.uniform(a_sign, ALL, "s32") * warp.uniform(b_sign, ALL, "s32")
        read_b = locate(warp, b, 0, int(width), transposes[-1:])
        read_a = None if isinstance(a, list) else locate(warp, a, warp.index % 4 * 16, 16, transposes[:1])
        held = None if read_a else _read_fragment(warp, a, kind, 16)

        def effect(actor):
            _accumulate(warp, results, sign * (read_a(actor) if read_a else held), read_b(actor), addends)

        start_grouped(warp, lanes, "wgmma", effect, results)

    return step
