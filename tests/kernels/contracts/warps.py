"""Runs each warp of a CTA as its first lane. A value that is not known is None.

An arrival under a predicate counts for that one lane, and any other for all 32.
"""

import bisect
import functools

from cula._device.ptx import WARP
from tests.kernels.contracts.barriers import Arrive, ContractError, Copy, Expect, Init, Meet, SetRegisters, Wait
from tests.kernels.contracts.integers import as_signed, find_scalar_operation
from tests.kernels.contracts.ptx import Address, items

_MOST_STEPS = 2_000_000  # of one warp
_SYNCHRONISING = ("bar", "barrier", "cp", "mbarrier", "setmaxnreg")


class Cta:
    def __init__(self, kernel, launch, host_arguments, guess, memory):
        self.launch, self.guess, self.memory = launch, guess, dict(memory)
        self.code = _keep_what_matters(kernel.code)
        self.shared, self.parameters, self.tile_bytes = {}, {}, {}
        self.symbols = {"%laneid": 0, "%ntid.x": launch.threads, "%ctaid.x": 0, "%ctaid.y": 0, "%ctaid.z": 0}
        for index, (name, parameter) in enumerate(zip(kernel.parameters, launch.parameters, strict=True)):
            address = self.symbols[name] = 128 * index
            self.tile_bytes[address] = parameter.tile_bytes
            index = parameter.host_argument
            _write(self.parameters, address, 8, 0 if index is None else host_arguments[index])
        names = {name for instruction, *_ in self.code for name in _names(instruction.operands)}
        self.symbols |= {name: 0 for name in names if name.startswith("__dynamic_shmem")}

    def start_warps(self):
        """Returns a generator of events for each warp. Each runs on only when asked for its next event."""
        return [_Warp(self, thread).run() for thread in range(0, self.launch.threads, WARP)]


class _Warp:
    def __init__(self, cta, thread):
        self.cta = cta
        self.registers = cta.symbols | {"%tid.x": thread}

    def run(self):
        position = 0
        for _ in range(_MOST_STEPS):
            instruction, results, operation = self.cta.code[position]
            position += 1
            if instruction.guard:
                enabled = self.registers.get(instruction.guard.lstrip("!"))
                if enabled is not None:
                    enabled = enabled != instruction.guard.startswith("!")
                elif instruction.name == "bra" and instruction.operands[0] < position:
                    enabled = False  # A loop of unknown length runs once.
                else:
                    enabled = self.cta.guess
                if not enabled:
                    continue
            if operation:
                sources = [self.value(operand) for operand in instruction.operands[1:]]
                self.registers[results[0]] = None if None in sources else operation(*sources)
            elif instruction.name == "bra":
                position = instruction.operands[0]
            elif instruction.name in ("ret", "exit"):
                return
            elif instruction.name in _SYNCHRONISING:
                yield from self.synchronise(instruction)
                self.registers |= dict.fromkeys(results, 1 if instruction.name == "mbarrier" else None)
            else:
                values = self.move(instruction) or [None] * len(results)
                self.registers.update(zip(results, values, strict=True))
        raise ContractError(f"a warp does not end, at: {instruction.text}")

    def value(self, operand):
        if isinstance(operand, Address):
            base = self.value(operand.base)
            return None if base is None else base + operand.offset
        return operand if isinstance(operand, int) else self.registers.get(operand)

    def known(self, instruction, *indices):
        values = [self.value(instruction.operands[index]) for index in indices]
        if None in values:
            raise ContractError(f"cannot work out the operands of: {instruction.text}")
        return values

    def inside_shared(self, instruction, address, size):
        address %= 2**32
        if address + size > self.cta.launch.dynamic_shared_bytes:
            raise ContractError(f"byte {address + size} is past the launch's shared memory, at: {instruction.text}")
        return address

    def move(self, instruction):
        """Runs an instruction that only moves values. Returns its results if they may be known."""
        name, modifiers, operands = instruction.name, instruction.modifiers, instruction.operands
        if name == "elect":
            return [0, 1]
        if name == "selp" and (condition := self.value(operands[3])) is not None:
            return [self.value(operands[1 if condition else 2])]
        if name == "shfl" and "idx" in modifiers and self.value(operands[2]) == 0:
            return [self.value(operands[1]), 1][: len(_names(operands[:1]))]
        if name == "mov" and modifiers[-1][0] in "sub":
            # Packs registers into a wider one, or unpacks it.
            scratch, size = {}, int(modifiers[-1][1:]) // 8
            self.store(scratch, 0, size // len(items(operands[1])), items(operands[1]))
            count = len(items(operands[0]))
            return _read(scratch, 0, size // count, count)
        if name == "atom" and "add" in modifiers:
            address, step = self.known(instruction, 1, 2)
            self.cta.memory[address] = self.cta.memory.get(address, 0) + step
            return [self.cta.memory[address] - step]
        if name == "ld" and "global" in modifiers:
            if "acquire" in modifiers:  # Other CTAs write it.
                return None
            first, size = self.value(operands[1]) or 0, int(modifiers[-1][1:]) // 8
            return [self.cta.memory.get(first + size * index, 0) for index in range(len(items(operands[0])))]
        if name in ("ld", "st") and (_is_shared(instruction) or "param" in modifiers):
            registers, place = operands[:2] if name == "ld" else operands[1::-1]
            size, count, address = int(modifiers[-1][1:]) // 8, len(items(registers)), self.value(place)
            if address is None:
                return None
            memory = self.cta.parameters
            if _is_shared(instruction):
                memory, address = self.cta.shared, self.inside_shared(instruction, address, size * count)
            if name == "st":
                return self.store(memory, address, size, items(registers))
            values = _read(memory, address, size, count)
            return [value and as_signed(value, 8 * size) for value in values] if modifiers[-1][0] == "s" else values
        return None

    def store(self, memory, address, size, operands):
        for index, operand in enumerate(operands):
            _write(memory, address + index * size, size, self.value(operand))

    def synchronise(self, instruction):
        name, modifiers, operands = instruction.name, instruction.modifiers, instruction.operands
        if any(modifier in ("cluster", "multicast::cluster") for modifier in modifiers):
            raise NotImplementedError(f"only one CTA is modelled, at: {instruction.text}")
        if name == "setmaxnreg":
            yield SetRegisters(operands[0])
        elif name == "mbarrier":
            yield from self.use_mbarrier(instruction)
        elif name == "cp":
            if "bulk" in modifiers and "mbarrier::complete_tx::bytes" in modifiers:
                yield self.load_bulk(instruction)
        elif "warp" not in modifiers:
            indices = range(1, len(operands) - 1) if "red" in modifiers else range(len(operands))
            index, threads, *_ = *self.known(instruction, *indices), self.cta.launch.threads
            yield Meet(index, threads, waits="arrive" not in modifiers)

    def use_mbarrier(self, instruction):
        action, last = instruction.modifiers[0], len(instruction.operands) - 1
        first = next(index for index, operand in enumerate(instruction.operands) if isinstance(operand, Address))
        address, *numbers = self.known(instruction, *range(first, last + 1))
        address = self.inside_shared(instruction, address, 8)
        lanes = 1 if instruction.guard else WARP
        if action == "init":
            yield Init(address, *numbers)
        elif action == "try_wait" and "parity" in instruction.modifiers:
            yield Wait(address, numbers[0])
        elif action in ("arrive", "expect_tx"):
            if "expect_tx" in instruction.modifiers:
                yield Expect(address, lanes * numbers.pop())
            if action == "arrive":
                yield Arrive(address, lanes * (numbers[0] if numbers else 1))
        else:
            raise NotImplementedError(f"not modelled: {instruction.text}")

    def load_bulk(self, instruction):
        if "tensor" in instruction.modifiers:
            destination, tensor_map, barrier = self.known(instruction, 0, 1, 2)
            size = self.cta.tile_bytes[tensor_map]
        else:
            destination, size, barrier = self.known(instruction, 0, 2, 3)
        destination = self.inside_shared(instruction, destination, size)
        for address in [address for address in self.cta.shared if destination <= address < destination + size]:
            del self.cta.shared[address]
        return Copy(barrier, size)


def _write(memory, address, size, value):
    for byte in range(size):
        if isinstance(value, int):
            memory[address + byte] = (value >> 8 * byte) & 255
        else:
            memory.pop(address + byte, None)


def _read(memory, address, size, count):
    words = ([memory.get(address + size * index + byte) for byte in range(size)] for index in range(count))
    return [None if None in word else int.from_bytes(word, "little") for word in words]


def _names(operands):
    return [item for operand in operands for item in items(operand) if isinstance(item, str)]


def _is_shared(instruction):
    return any(modifier.startswith("shared") for modifier in instruction.modifiers)


def _results(instruction):
    has_none = instruction.name in ("bar", "barrier") and "red" not in instruction.modifiers
    first = () if has_none else instruction.operands[:1]
    return _names(operand for operand in first if not isinstance(operand, Address))


def _operation(instruction):
    is_scalar = not any(isinstance(operand, tuple) for operand in instruction.operands)
    return find_scalar_operation(instruction.name, instruction.modifiers) if is_scalar else None


@functools.lru_cache(maxsize=4)
def _keep_what_matters(code):
    """Drops what no branch, barrier or shared store depends on. Adds each instruction's results and function."""
    steps = [(instruction, _results(instruction), _operation(instruction)) for instruction in code]
    writers = {}
    for index, (_, results, _) in enumerate(steps):
        for name in results:
            writers.setdefault(name, []).append(index)

    roots = ("bra", "exit", "ret", *_SYNCHRONISING)
    pending = [i for i, step in enumerate(code) if step.name in roots or (step.name == "st" and _is_shared(step))]
    kept = set(pending)
    while pending:
        instruction, _, operation = steps[pending.pop()]
        reads = operation or instruction.name in (*roots, "atom", "ld", "mov", "selp", "shfl", "st")
        for name in [(instruction.guard or "").lstrip("!"), *(_names(instruction.operands) if reads else ())]:
            new = set(writers.pop(name, ())) - kept
            kept |= new
            pending += new

    order = sorted(kept)
    return [_retarget(steps[index], order) for index in order]


def _retarget(step, order):
    instruction, *rest = step
    if instruction.name == "bra":
        instruction = instruction._replace(operands=(bisect.bisect_left(order, instruction.operands[0]),))
    return instruction, *rest
