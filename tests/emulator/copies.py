"""Asynchronous copies: TMA's tiles, plain bulk copies and `st.async`."""

import numpy as np

from tests.emulator.asynchrony import start_counted, start_grouped
from tests.emulator.host import TensorMap
from tests.emulator.loads import SPACE, VECTOR, as_list
from tests.emulator.memory import RANK_SHIFT, swizzle
from tests.emulator.program import translates
from tests.emulator.races import LANES
from tests.kernels.contracts import ContractError

_UNIT = 16
_BYTES = r"\.mbarrier::complete_tx::bytes"


def _address(warp, space, place, lane):
    return int(warp.address(space, place, [lane])[0])


def _locate_box(warp, place, lane, shared):
    """Returns the map, each element's global and shared address, and whether it is inside the tensor."""
    tensor = warp.cta.grid.arguments.get(_address(warp, "param", place, lane))
    if not isinstance(tensor, TensorMap) or len(tensor.box) != len(place.coordinates):
        raise ContractError(f"the operand is no tensor map of {len(place.coordinates)} dimensions")
    corner, item_bytes = warp.registers["s32"][place.coordinates, lane].tolist(), tensor.strides[0]
    if shared % 128 or corner[0] * item_bytes % _UNIT:
        raise ContractError(f"a box from {corner}, at {shared:#x} in shared memory, is not aligned")
    addresses, inside = np.array(tensor.address), np.array(True)
    for start, count, size, stride in zip(corner, tensor.box, tensor.sizes, tensor.strides, strict=True):
        indices = start + np.arange(count)[:, None]
        addresses = (indices * stride + addresses).ravel()
        inside = ((indices >= 0) & (indices < size) & inside).ravel()
    units = swizzle(shared + np.arange(0, len(inside) * item_bytes, _UNIT), tensor.swizzle)
    return tensor, addresses[inside], units, inside


def _find_places(warp, lane, space, *places):
    """The target of a counted copy, and its barrier."""
    target, barrier = (_address(warp, space, place, lane) for place in places)
    if target >> RANK_SHIFT != barrier >> RANK_SHIFT:
        raise ContractError("a copy's barrier is not in the CTA that it writes to")
    return target, barrier


def _for_each_lane(start):
    def step(warp, lanes):
        for lane in LANES[lanes].tolist():
            start(warp, lane)

    return step


@translates(rf"cp\.async\.bulk\.tensor\.\dd\.(?P<space>{SPACE})\.global(?:\.tile)?{_BYTES}(?:\.L2::cache_hint)?")
def load_tile(target, source, barrier, *policy, space):
    def start(warp, lane):
        shared, counter = _find_places(warp, lane, space, target, barrier)
        tensor, addresses, units, inside = _locate_box(warp, source, lane, shared)

        def copy(actor):
            values = np.zeros(len(inside), f"u{tensor.strides[0]}")
            values[inside] = warp.cta.memory("global").read(None, addresses, values.itemsize)[:, 0]
            warp.cta.memory(space).write(actor, units, values.reshape(len(units), -1))

        start_counted(warp, lane, space, counter, _UNIT * len(units), copy)

    return _for_each_lane(start)


@translates(r"cp\.async\.bulk\.tensor\.\dd\.global\.shared::cta(?:\.tile)?\.bulk_group(?:\.L2::cache_hint)?")
def store_tile(target, source, *policy):
    def start(warp, lane):
        tensor, addresses, units, inside = _locate_box(warp, target, lane, _address(warp, "shared", source, lane))
        size = tensor.strides[0]

        def copy(actor):
            values = warp.cta.shared.read(actor, units, size, _UNIT // size).reshape(-1, 1)[inside]
            warp.cta.memory("global").write(None, addresses, values)

        start_grouped(warp, [lane], "cp.async.bulk", copy)

    return _for_each_lane(start)


@translates(rf"cp\.async\.bulk\.(?P<to>{SPACE})\.(?P<origin>{SPACE}){_BYTES}")
def copy_bulk(target, source, size, barrier, *, to, origin):
    def start(warp, lane):
        cta, count = warp.cta, warp.uniform(size, [lane])
        if count % _UNIT:
            raise ContractError(f"{count} bytes are not a multiple of {_UNIT}")
        offsets, first = np.arange(0, count, _UNIT), _address(warp, origin, source, lane)
        place, counter = _find_places(warp, lane, to, target, barrier)

        def copy(actor):
            if cta.exited and origin != "global":
                raise ContractError("the CTA that it reads has exited")
            cta.memory(to).write(actor, place + offsets, cta.memory(origin).read(actor, first + offsets, 4, _UNIT // 4))

        start_counted(warp, lane, to, counter, count, copy)

    return _for_each_lane(start)


@translates(r"cp\.async\.bulk\.prefetch\.L2\.global(?:\.L2::cache_hint)?")
def prefetch_bulk(source, size, *policy):
    def start(warp, lane):
        if (_address(warp, "global", source, lane) | warp.uniform(size, [lane])) % _UNIT:
            raise ContractError(f"the range is not aligned to {_UNIT} bytes")

    return _for_each_lane(start)


@translates(rf"st\.async(?:\.weak)?\.(?P<space>shared::cluster){_BYTES}{VECTOR}")
def send(target, sources, barrier, *, space, kind, bits):
    def start(warp, lane):
        place, counter = _find_places(warp, lane, space, target, barrier)
        values = warp.fetch(f"u{bits}", as_list(sources), [lane])

        def copy(actor):
            warp.cta.memory(space).write(actor, np.array([place]), values)

        start_counted(warp, lane, space, counter, values.nbytes, copy, needs_fence=False)

    return _for_each_lane(start)
