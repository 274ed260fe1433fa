"""Instructions that work on registers alone, within each lane or across a warp."""

import numpy as np

from tests.emulator.floats import find_float_operation
from tests.emulator.memory import RANK_SHIFT
from tests.emulator.program import Flow, translates
from tests.emulator.races import LANES
from tests.emulator.warp import mask_of
from tests.kernels.contracts.integers import Operation, find_integer_operation


def _apply(operation, result, *sources):
    function, result_kind, kinds = operation
    typed = list(zip(kinds, sources, strict=True))

    def step(warp, lanes):
        registers = warp.registers
        registers[result_kind][result, lanes] = function(*[registers[kind][row, lanes] for kind, row in typed])

    return step


@translates(r"mov\.[bsuf](?P<bits>\d+)")
def move(result, source, *, bits):
    if isinstance(result, list) and len(result) == 1:
        return move(*result, source, bits=bits)
    kind = f"u{bits}"
    if isinstance(result, list) or isinstance(source, list):
        part = f"u{int(bits) // len(result if isinstance(result, list) else source)}"

        def regroup(warp, lanes):
            whole, parts = warp.registers[kind], warp.registers[part]
            if isinstance(source, list):
                whole[result, lanes] = warp.fetch(part, source, lanes).copy().view(whole.dtype)[:, 0]
            else:
                warp.store(part, result, lanes, whole[source, lanes].copy().view(parts.dtype).reshape(-1, len(result)))

        return regroup

    def step(warp, lanes):
        registers = warp.registers[kind]
        registers[result, lanes] = registers[source, lanes]
        groups = warp.groups["wgmma"]
        if source in groups.results:  # ptxas gives both the same register, so the move follows the product.
            groups.results[result] = groups.results[source]
            groups.defer(groups.results[source], lambda: np.copyto(registers[result], registers[source]))

    return step


@translates(r"(?P<opcode>.*)")
def compute(*rows, opcode):
    operation = find_integer_operation(opcode) or find_float_operation(opcode)
    return operation and all(isinstance(row, int) for row in rows) and _apply(operation, *rows)


@translates(r"selp\.[bsuf](?P<bits>\d+)")
def select(*rows, bits):
    kind = f"u{bits}"
    return _apply(Operation(lambda a, b, test: np.where(test, a, b), kind, (kind, kind, "pred")), *rows)


@translates(r"mapa\.shared::cluster\.(?P<kind>u32|u64)")
def map_address(*rows, kind):
    move_to = Operation(lambda address, rank: address % (1 << RANK_SHIFT) | rank << RANK_SHIFT, kind, ("u32", "u32"))
    return _apply(move_to, *rows)


@translates(r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32", Flow.COLLECTIVE)
def shuffle(results, source, which, limits, members, *, mode):
    result, *found = results if isinstance(results, list) else [results]

    def step(warp, lanes):
        warp.require(warp.uniform(members, lanes))
        registers, own = warp.registers["s32"], LANES[lanes]
        b, c = registers[which, lanes] & 31, warp.uniform(limits, lanes)
        segment = c >> 8 & 31
        last = own & segment | c & 31 & ~segment
        other = own & segment | b & ~segment if mode == "idx" else {"up": own - b, "down": own + b}.get(mode, own ^ b)
        valid = other >= last if mode == "up" else other <= last
        other = np.where(valid, other, own)
        registers[result, lanes] = np.where(warp.active >> other & 1, registers[source, other], -1)
        for row in found:
            warp.registers["pred"][row, lanes] = valid

    return step


@translates(r"vote\.sync\.(?P<mode>all|any|uni|ballot)\.(pred|b32)", Flow.COLLECTIVE)
def vote(result, source, members, *, mode):
    def step(warp, lanes):
        warp.require(warp.uniform(members, lanes))
        ayes = mask_of(warp.registers["pred"][source]) & warp.active
        outcomes = {"all": ayes == warp.active, "any": ayes != 0, "uni": ayes in (0, warp.active), "ballot": ayes}
        warp.registers["u32"][result, lanes] = outcomes[mode]

    return step


@translates(r"activemask\.b32")
def active_mask(result):
    def step(warp, lanes):
        warp.registers["u32"][result, lanes] = warp.active

    return step


@translates(r"redux\.sync\.(?P<mode>add|min|max|and|or|xor)\.(?P<kind>[bsu]32)", Flow.COLLECTIVE)
def reduce_lanes(result, source, members, *, mode, kind):
    combine = find_integer_operation(f"{mode}.{kind}").function

    def step(warp, lanes):
        warp.require(warp.uniform(members, lanes))
        registers = warp.registers[kind]
        registers[result, lanes] = combine.reduce(registers[source, lanes], dtype=registers.dtype)

    return step


@translates(r"elect\.sync", Flow.COLLECTIVE)
def elect(results, members):
    def step(warp, lanes):
        warp.require(warp.uniform(members, lanes))
        own = LANES[lanes]
        warp.registers["u32"][results[0], lanes] = own[0]
        warp.registers["pred"][results[1], lanes] = own == own[0]

    return step
