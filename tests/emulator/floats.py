"""PTX's floating-point instructions, as functions of arrays. The approximate ones are exact here."""

import functools
import re

import numpy as np

from tests.kernels.contracts.integers import COMPARISONS, INTEGER_TYPES, Operation

_STORAGE = {"f32": "f32", "f64": "f64", "f16": "u16", "bf16": "u16", "f16x2": "u32", "bf16x2": "u32"}
_FLOAT = "|".join(_STORAGE)
_FUNCTIONS = {
    1: {"abs": np.abs, "neg": np.negative, "ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "sqrt": np.sqrt}
    | {"rsqrt": lambda a: 1 / np.sqrt(a), "tanh": np.tanh, "sin": np.sin, "cos": np.cos, "mov": np.asarray},
    2: {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "min": np.fmin, "max": np.fmax}
    | {"min.NaN": np.minimum, "max.NaN": np.maximum, "copysign": lambda a, b: np.copysign(b, a)},
    3: {"fma": lambda a, b, c: a.astype(np.float64) * b + c},
}
_TESTS = COMPARISONS | {"ne": lambda a, b: (a < b) | (a > b), "num": lambda a, b: ~(np.isnan(a) | np.isnan(b))}
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
_TESTS |= {name: lambda a, b, test=_TESTS[opposite]: ~test(a, b) for name, opposite in _OPPOSITES.items()}
_TO_INTEGRAL = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def decode(kind, bits):
    """The numbers in an array of registers: twice as many, if each holds a pair."""
    if kind.startswith("bf16"):
        return (np.ascontiguousarray(bits).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if kind.startswith("f16"):
        return np.ascontiguousarray(bits).view(np.float16).astype(np.float32)
    return bits


def encode(kind, numbers):
    """Rounds to the nearest."""
    if kind in ("f32", "f64"):
        return numbers.astype(np.float32 if kind == "f32" else np.float64, copy=False)
    if kind.startswith("f16"):
        return numbers.astype(np.float16).view(INTEGER_TYPES[_STORAGE[kind]])
    bits = numbers.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype("u2")
    rounded[np.isnan(numbers)] = np.iinfo(rounded.dtype).max >> 1
    return rounded.view(INTEGER_TYPES[_STORAGE[kind]])


def _flush(kind, numbers):
    return numbers * (np.abs(numbers) >= (2.0**-14 if kind.startswith("f16") else 2.0**-126))


def _make_operation(function, count, result, source, flags):
    """Wraps a function of numbers in the decoding, flushing, clamping and rounding that its opcode asks for."""

    def compute(*sources):
        numbers = [decode(source, x) for x in sources]
        value = function(*([_flush(source, x) for x in numbers] if "ftz" in flags else numbers))
        if result not in _STORAGE:
            return value
        value = _flush(result, value) if "ftz" in flags else value
        return encode(result, np.fmin(np.fmax(value, 0), 1) if "sat" in flags else value)

    is_plain = source == "f32" and result in ("f32", "pred") and not flags & {"ftz", "sat"}
    stored = (_STORAGE.get(source, source),) * count
    return Operation(function if is_plain else compute, _STORAGE.get(result, result), stored)


def _find_conversion(result, source, flags):
    to_integral = next((_TO_INTEGRAL[flag] for flag in flags if flag in _TO_INTEGRAL), np.asarray)
    if result in INTEGER_TYPES:
        limits = np.iinfo(INTEGER_TYPES[result])

        def saturate(a):
            numbers = np.nan_to_num(to_integral(a)).tolist()
            return np.array([min(max(int(x), limits.min), limits.max) for x in numbers], limits.dtype)

        return _make_operation(saturate, 1, result, source, flags)
    if result.endswith("x2"):
        return _make_operation(lambda high, low: np.array([low, high]).T.ravel(), 2, result, source, flags)
    return _make_operation(to_integral, 1, result, source, flags)


@functools.cache
def find_float_operation(opcode):
    """Returns None for any other instruction, and for directed rounding."""
    parts = opcode.split(".")
    flags = {"rn", "approx", "full", "ftz", "sat", *_TO_INTEGRAL}.intersection(parts)
    stem, _, kind = ".".join(part for part in parts if part not in flags).rpartition(".")
    match = re.fullmatch(rf"cvt\.({_FLOAT}|[su]\d+)", stem)
    if match and (kind in _STORAGE or (kind in INTEGER_TYPES and match[1] in _STORAGE)):
        return _find_conversion(match[1], kind, flags)
    if kind not in _STORAGE:
        return None
    if stem.removeprefix("setp.") in _TESTS and not kind.endswith("x2"):
        return _make_operation(_TESTS[stem.removeprefix("setp.")], 2, "pred", kind, flags)
    count = next((count for count, functions in _FUNCTIONS.items() if stem in functions), None)
    return count and _make_operation(_FUNCTIONS[count][stem], count, kind, kind, flags)
