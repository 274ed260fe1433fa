"""Remembers the calls that passed every check and needed no copy, because checking costs more than launching.

A later call that is the same in all but its addresses has only those checked. No tensor is kept, and nothing that
depends on a tensor's values. The tables change by single operations and are emptied when full, so they need no lock.
"""

import contextlib
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _increment_version
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad
from torch.cuda import _exchange_device, _maybe_exchange_device

from cula._api.layout import ALIGNMENT, extent, interleave
from cula._api.tracing import is_tracing
from cula._launch.tensors import Launch, allocate

Results = tuple[Tensor, Tensor | None]

_MOST_KEYS = 4096
_MOST_FOR_A_KEY = 16
_MOST_PLACEMENTS = 4096


class Shortcut:
    """How to repeat a call. Its positions count the call's distinct tensors, then None, then its new results."""

    def __init__(
        self,
        given: Sequence[Any],
        launched: Sequence[Any],
        results: Results,
        launch: Launch,
        aligned: Iterable[Any],
        written: Iterable[Any],
    ) -> None:
        """`launched` is what `launch` took. It and the others hold only `given`'s tensors, `results` and None."""
        self.absent = [place for place, x in enumerate(given) if x is None]
        places: dict[int, int] = {}
        self.twins = [
            (place, first)
            for place, x in enumerate(given)
            if x is not None and (first := places.setdefault(id(x), place)) != place
        ]
        self.pick_distinct = itemgetter(*places.values())
        distinct = self.pick_distinct(given)
        # Compares types, dtypes, devices, shapes, strides and `requires_grad` several times faster than Python.
        self.guard = TensorGuards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

        new = [x for x in results if x is not None and id(x) not in places]
        positions = {id(x): position for position, x in enumerate((*distinct, None, *new))}
        self.new_layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in new]
        self.pick_launched = itemgetter(*[positions[id(x)] for x in launched])
        self.pick_results = itemgetter(*[positions[id(x)] for x in results])
        self.aligned = [positions[id(x)] for x in aligned if id(x) in places]
        self.written = [positions[id(x)] for x in written if id(x) in places]
        self.extents = [*map(extent, distinct)] if self.written else []
        self.device, self.launch = distinct[0].get_device(), launch

    def match(self, tensors: Sequence[Any]) -> tuple[Tensor, ...] | None:
        """The distinct tensors of a call with the same key, if they are like this one's."""
        for place in self.absent:
            if tensors[place] is not None:
                return None
        for place, first in self.twins:
            if tensors[place] is not tensors[first]:
                return None
        distinct = self.pick_distinct(tensors)
        for x in distinct:
            if getattr(x, "is_nested", True):  # The guard would abort the process.
                return None
        return distinct if self.guard(*distinct) else None

    def admits(self, tensors: Sequence[Tensor], addresses: Sequence[int]) -> bool:
        """Whether tensors of the right layouts lie where the kernel can use them."""
        for position in self.aligned:
            if addresses[position] % ALIGNMENT:
                return False
        for written in self.written:
            start = addresses[written]
            end = start + self.extents[written]
            for other, address in enumerate(addresses):
                meets = address < end and start < address + self.extents[other] and other != written
                if meets and not interleave(tensors[other], tensors[written]):
                    return False
        return True


_shortcuts: dict[tuple, tuple[Shortcut, ...]] = {}
_placements: set[tuple] = set()
"""A shortcut and addresses that it has admitted: PyTorch's allocator hands out the same ones again and again."""


def _key(tensors: Sequence[Any], settings: tuple) -> tuple:
    return settings, len(tensors), tensors[0].shape, is_grad_enabled()


def find_shortcut(tensors: Sequence[Any], settings: tuple) -> tuple[Shortcut, tuple[Tensor, ...]] | None:
    """The shortcut of a call like this one, and this one's distinct tensors."""
    if forward_ad._current_level >= 0:  # A tensor may have a tangent, which only the checks see.
        return None
    try:
        candidates = _shortcuts.get(_key(tensors, settings), ())
    except (AttributeError, RuntimeError, TypeError):  # The checks will say what is wrong.
        return None
    for shortcut in candidates:
        if distinct := shortcut.match(tensors):
            return shortcut, distinct
    return None


def take_shortcut(tensors: Sequence[Any], settings: tuple) -> Results | None:
    """Run the call if one like it is remembered. Otherwise do nothing and return None."""
    if is_tracing() or not (found := find_shortcut(tensors, settings)):
        return None
    shortcut, distinct = found
    addresses = [*map(Tensor.data_ptr, distinct)]
    placement = (shortcut, *addresses)
    if placement not in _placements:
        if not shortcut.admits(distinct, addresses):
            return None
        if len(_placements) >= _MOST_PLACEMENTS:
            _placements.clear()
        _placements.add(placement)

    everything = [*distinct, None]
    addresses.append(0)
    previous_device = _exchange_device(shortcut.device)
    try:
        for shape, strides, dtype in shortcut.new_layouts:
            result = allocate(shape, strides, dtype)
            everything.append(result)
            addresses.append(result.data_ptr())
        shortcut.launch(*shortcut.pick_launched(addresses))
    finally:
        if previous_device != shortcut.device:
            _maybe_exchange_device(previous_device)
    for position in shortcut.written:
        _increment_version((distinct[position],))
    return shortcut.pick_results(everything)


def remember(tensors: Sequence[Any], settings: tuple, shortcut: Shortcut) -> None:
    if len(_shortcuts) >= _MOST_KEYS:
        _shortcuts.clear()
    key = _key(tensors, settings)
    with contextlib.suppress(TypeError):  # A switch may be anything with a truth value, hashable or not.
        _shortcuts[key] = (shortcut, *_shortcuts.get(key, ()))[:_MOST_FOR_A_KEY]
