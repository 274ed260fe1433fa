"""Loads and stores. An Int32 address is in shared memory and an Int64 address in global memory; both count bytes."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, get_type_hints

from cutlass import AddressSpace, Boolean, Float32, Int8, Int32, Int64, cute

from cula._device.ptx import as_bits, as_float, asm, pack, registers, select, unpack
from cula._plan.arguments import Numbers, Wide

Record = TypeVar("Record", bound=tuple)

_DEVICE_TYPES = {int: Int32, Wide: Int64, float: Float32}


def shared_start(alignment: int) -> Int32:
    """The address of the CTA's dynamic shared memory."""
    return Int32(cute.arch.get_dyn_smem(Int8, alignment).toint())


def _view(kind: type, address: Any) -> Any:
    space = AddressSpace.smem if type(address) is Int32 else AddressSpace.gmem
    return cute.make_tensor(cute.make_ptr(kind, address, space), cute.make_layout(1))


def load(kind: type, address: Any) -> Any:
    return _view(kind, address)[0]


def store(address: Any, value: Any) -> None:
    _view(type(value), address)[0] = value


def _vector_suffix(address: Any, count: int) -> str:
    return f"{'shared' if type(address) is Int32 else 'global'}{f'.v{count}' if count > 1 else ''}.b32"


def load_vector(kind: type, address: Any, count: int = 4) -> list:
    """Loads 1, 2 or 4 words in one access."""
    return asm(f"ld.{_vector_suffix(address, count)} {registers(0, count)}, [${count}];", [kind] * count, address)


def store_vector(address: Any, words: Sequence[Any]) -> None:
    asm(f"st.{_vector_suffix(address, len(words))} [$0], {registers(1, len(words))};", (), address, *words)


_SIZE_SUFFIXES = {2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


def load_if(present: Boolean | bool, address: Int64, size: int, default: Any = 0) -> list[Int32]:
    """Loads 2, 4, 8 or 16 bytes of global memory into words, without a branch."""
    return reload_if(present, address, size, [Int32(default)] * max(size // 4, 1))


def reload_if(present: Boolean | bool, address: Int64, size: int, words: Sequence[Int32]) -> list[Int32]:
    """The same, in place of `words`."""
    count = len(words)
    load = f"@p ld.global.{_SIZE_SUFFIXES[size]} {registers(0, count)}, [${count}];"
    text = f"{{ .reg .pred p; setp.ne.s32 p, ${count + 1}, 0; {load} }}"
    return asm(text, (), address, Int32(present), tied=words)


def load_bf16(present: Boolean | bool, address: Int64, count: int) -> list[Float32]:
    return unpack(load_if(present, address, 2 * count))[:count]


def store_if(present: Boolean | bool, address: Int64, size: int, words: Sequence[Int32]) -> None:
    store = f"@p st.global.{_SIZE_SUFFIXES[size]} [$0], {registers(2, len(words))};"
    asm(f"{{ .reg .pred p; setp.ne.s32 p, $1, 0; {store} }}", (), address, Int32(present), *words)


def store_bf16(present: Boolean | bool, address: Int64, values: Sequence[Float32]) -> None:
    """Rounds and stores 1, 2 or 4 values."""
    store_if(present, address, 2 * len(values), pack([*values, *values[: len(values) % 2]]))


def fetch_floats(numbers: Numbers, index: Any, count: int, present: Boolean | bool = True) -> list[Int32]:
    """Starts to read aligned neighbours, bf16 or fp32. Nothing waits for them until `widen_floats`."""
    address = numbers.address + Int64(index) * numbers.item_bytes
    present = Boolean(present) & (numbers.address != 0)
    # Each width has its own registers: two loads into one would wait for each other, though only one is executed.
    return [word for size in (4, 2) for word in load_if(present & (numbers.item_bytes == size), address, count * size)]


def widen_floats(words: Sequence[Int32]) -> list[Float32]:
    count = 2 * len(words) // 3
    return [as_float(wide | as_bits(x)) for wide, x in zip(words[:count], unpack(words[count:]), strict=False)]


def load_float(numbers: Numbers, index: Any, present: Boolean | bool = True) -> Float32:
    """Reads a bf16 or fp32 without a branch. Gives 0 if the tensor is absent or `present` is false."""
    return widen_floats(fetch_floats(numbers, index, 1, present))[0]


def load_index(numbers: Numbers, index: Any, default: Any, present: Boolean | bool = True) -> Int32:
    """Reads an int32 or int64 without a branch. One that does not fit comes out negative."""
    address = numbers.address + Int64(index) * numbers.item_bytes
    present = Boolean(present) & (numbers.address != 0)
    (low,), (high,) = (
        load_if(present, address, 4, default),
        load_if(present & (numbers.item_bytes == 8), address + 4, 4),
    )
    return select(high != 0, -1, low)


@cute.jit
def load_integer(numbers: Numbers, index: Any) -> Int64:
    """Reads an int32 or int64."""
    address = numbers.address + Int64(index) * numbers.item_bytes
    value = Int64(0)
    if numbers.item_bytes == 8:
        value = load(Int64, address)
    else:
        value = Int64(load(Int32, address))
    return value


def prefetch_line(address: Int64) -> None:
    asm("prefetch.global.L2 [$0];", (), address)


def prefetch_range(address: Int64, size: Int32) -> None:
    """Starts to bring `size` bytes into L2. Call it from one thread."""
    asm("cp.async.bulk.prefetch.L2.global [$0], $1;", (), address, size)


def make_record(record_type: type[Record], leaf: Any) -> Record:
    """Builds a nested NamedTuple by calling `leaf(device_type)` for each of its scalars in order."""
    hints = get_type_hints(record_type, include_extras=True).values()
    return record_type(
        *(leaf(_DEVICE_TYPES[hint]) if hint in _DEVICE_TYPES else make_record(hint, leaf) for hint in hints)
    )


def zero_record(record_type: type[Record]) -> Record:
    return make_record(record_type, lambda kind: kind(0))


def _scalars(record: tuple) -> Iterator[Any]:
    for field in record:
        yield from _scalars(field) if isinstance(field, tuple) else (field,)


class _Packer:
    """Hands out the offsets of a record's scalars, each aligned to its size."""

    size = 0

    def place(self, kind: Any) -> int:
        width = kind.width // 8
        offset = -(-self.size // width) * width
        self.size = offset + width
        return offset


def record_bytes(record_type: type[tuple]) -> int:
    packer = _Packer()
    make_record(record_type, packer.place)
    return packer.size


def load_record(record_type: type[Record], address: Any) -> Record:
    """Fields that the caller leaves unused are not read."""
    packer = _Packer()
    return make_record(record_type, lambda kind: load(kind, address + packer.place(kind)))


def store_record(address: Any, record: tuple) -> None:
    packer, scalars = _Packer(), _scalars(record)
    make_record(type(record), lambda kind: store(address + packer.place(kind), kind(next(scalars))))
