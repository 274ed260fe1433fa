"""Evaluates a traced host function, so that grids, tensor maps and kernel parameters are the product's own."""

import math
import operator
import re
from typing import NamedTuple

import numpy as np

from tests.kernels.contracts import ContractError
from tests.kernels.contracts.integers import COMPARISONS, as_signed

_OPERATION = re.compile(r'\s*(?:(%\w+)(?::\d+)? = )?"([\w.]+)"\(([^)]*)\)(.*)')
_SIGNED = {"addi": operator.add, "subi": operator.sub, "muli": operator.mul, "floordivsi": operator.floordiv}
_SIGNED |= {"andi": operator.and_, "ori": operator.or_, "xori": operator.xor, "minsi": min, "maxsi": max}
_SIGNED |= {"shli": operator.lshift, "shrsi": operator.rshift, "extsi": int, "trunci": int, "fptosi": int}
_SIGNED |= {"addf": operator.add, "subf": operator.sub, "mulf": operator.mul, "divf": operator.truediv, "sitofp": float}
_SIGNED |= {"divsi": lambda a, b: int(a / b), "remsi": math.fmod, "select": lambda test, a, b: a if test else b}
_UNSIGNED = {"divui": operator.floordiv, "remui": operator.mod, "shrui": operator.rshift, "extui": int}


class TensorMap(NamedTuple):
    """Its dimensions are in TMA's order, the contiguous one first. Strides and the swizzle count bytes."""

    address: int
    sizes: list[int]
    strides: list[int]
    box: list[int]
    swizzle: int


class Launch(NamedTuple):
    entry: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    cluster: tuple[int, int, int]
    shared_bytes: int
    early: bool
    """Whether it may start before the previous kernel ends."""
    parameters: list
    """Each a NumPy scalar, a TensorMap, or None for the coordinates that go with one."""


def trace_launches(host, arguments):
    """Returns the launches that the host function makes when given these scalars."""
    _, signature, *lines = host.splitlines()
    declared = re.findall(r"(%\w+): ([^,)]+)", signature)
    values = {}
    for (name, kind), argument in zip(declared, arguments, strict=True):
        values[name] = _typed(kind, argument)
        if kind[0] == "i" and values[name] != argument:
            raise ContractError(f"the host function's {name} is an {kind}, and is given {argument!r}")
    return list(_Function(values).run(iter(lines), live=True))


class _Function:
    """Most of a trace is layout algebra that no launch depends on, so a value is worked out only when it is needed."""

    def __init__(self, values):
        self.values, self.yielded = values, []

    def run(self, lines, live):
        """Takes the lines of one region."""
        for line in lines:
            if line.lstrip().startswith("}"):
                return
            result, name, operands, rest = _OPERATION.match(line).groups()
            operands = re.findall(r"%[\w#]+", operands)
            if name == "scf.if":
                taken = live and bool(self[operands[0]])
                yield from self.run(lines, taken)
                yield from self.run(lines, live and not taken)
                for index, value in enumerate(self.yielded):
                    self.values[f"{result}#{index}"] = self.values[result] = value
            elif name == "scf.for" and not result:
                counter, body = re.search(r"%\w+", next(lines))[0], _take_region(lines)
                for step in range(*(int(self[operand]) for operand in operands)) if live else ():
                    self.values[counter] = np.int32(step)
                    yield from self.run(iter(body), live)
            elif rest.endswith("({"):
                raise NotImplementedError(f"not emulated on the host: {line.strip()}")
            elif not live:
                continue
            elif name == "scf.yield":
                self.yielded = [self[operand] for operand in operands]
            elif name.startswith("cuda.launch_cfg.") and not result:
                self[operands[0]][name.rpartition(".")[2]] = tuple(int(self[operand]) for operand in operands[1:])
            elif name == "cuda.launch_ex":
                yield _make_launch(re.search(r"@kernels::@(\w+)", rest)[1], *map(self.__getitem__, operands))
            elif "make_non_exec_tiled_tma" in name:
                self.values[f"{result}#0"], self.values[f"{result}#1"] = _Pending(name, operands[:1], rest), None
            else:
                self.values[result] = _Pending(name, operands, rest)

    def __getitem__(self, name):
        value = self.values[name]
        if isinstance(value, _Pending):
            value = self.values[name] = _evaluate(value.name, [self[x] for x in value.operands], value.text)
        return value


def _take_region(lines):
    body, depth = [], 1
    while depth:
        body.append(next(lines))
        depth += body[-1].endswith("{") - body[-1].lstrip().startswith("}")
    return body


class _Pending(NamedTuple):
    name: str
    operands: list[str]
    text: str


def _typed(kind, value):
    if kind == "i1":
        return np.bool_(int(value) & 1)
    if match := re.fullmatch(r"([if])(\d+)", kind):
        bits = int(match[2])
        return np.dtype(f"{match[1]}{bits // 8}").type(as_signed(int(value), bits) if match[1] == "i" else value)
    return value


def _evaluate(name, operands, text):
    action, kind = name.rpartition(".")[2], text.rpartition(" -> ")[2]
    if name.startswith("arith."):
        signed = [x.item() for x in operands]
        unsigned = [x.item() % 256**x.itemsize for x in operands]
        if action == "constant":
            literal = re.search(r"value = ([^ }]+)", text)[1]
            return _typed(kind, literal == "true" if kind == "i1" else literal)
        if action == "cmpi":
            predicate = int(re.search(r"predicate = (\d)", text)[1])
            compare = list(COMPARISONS.values())[predicate if predicate < 6 else predicate - 4]
            return np.bool_(compare(*(signed if predicate < 6 else unsigned)))
        if action in _SIGNED or action in _UNSIGNED:
            return _typed(kind, _SIGNED[action](*signed) if action in _SIGNED else _UNSIGNED[action](*unsigned))
    elif action in ("assume", "inttoptr", "get_scalars", "make_int_tuple") and len(operands) == 1:
        return operands[0]
    elif action in ("make_shape", "make_stride"):
        dynamic = iter(operands)
        return [int(next(dynamic) if leaf[0] == "?" else leaf) for leaf in re.findall(r"\?(?:\{.*?\})?|\d+", kind)]
    elif action in ("make_layout", "make_view"):
        return operands
    elif action == "kernel_smem_size":  # what a kernel allocates through the DSL
        return np.int64(0)
    elif name == "cuda.launch_cfg.create":
        numbers = tuple(map(int, operands))
        return {"block": numbers[:3], "shared_bytes": numbers[3], "grid": numbers[4:7]}
    elif "make_non_exec_tiled_tma" in action:
        return _make_tensor_map(*operands[0], text)
    raise NotImplementedError(f"not emulated on the host: {name}{text}")


def _make_tensor_map(address, layout, text):
    box, modes = (part.split(",") for part in re.search(r'tma_gbasis = <"\((.*?)\):\((.*?)\)"', text).groups())
    kind = re.search(r"memref<(\w+)", text)[1]
    item_bytes = int(re.search(r"\d+", kind)[0]) // 8
    sizes, strides = ([part[int(mode.removeprefix("1@"))] for mode in modes] for part in layout)
    swizzle = 16 << int(match[1]) if (match := re.search(r"S<(\d),4,3>", text)) else 16
    made = TensorMap(int(address), sizes, [x * item_bytes for x in strides], [*map(int, box)], swizzle)
    if (
        any(x % 16 for x in (made.address, made.box[0] * item_bytes, *made.strides[1:]))
        or not (strides[0] == 1 and all(0 <= stride < 2**40 for stride in made.strides))
        or not (min(sizes) > 0 and max(made.box) <= 256)
        or 16 < swizzle < made.box[0] * item_bytes
    ):
        raise ContractError(f"TMA cannot take {made}")
    return made


def _make_launch(entry, settings, *parameters):
    grid, cluster = settings["grid"], settings.get("cluster_dim", (1, 1, 1))
    if min(grid) < 1 or max(grid[1:]) > 65535 or any(map(operator.mod, grid, cluster)):
        raise ContractError(f"a grid of {grid} in clusters of {cluster} cannot be launched")
    early = any(settings.get("programmatic_stream_serialization_allowed", ()))
    return Launch(entry, grid, settings["block"], cluster, settings["shared_bytes"], early, list(parameters))
