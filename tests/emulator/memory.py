"""State spaces, which refuse any access that is misaligned or outside their regions."""

import ctypes

import numpy as np

from tests.kernels.contracts import ContractError

RANK_SHIFT = 24  # As on the GPU, every shared address holds its CTA's rank in the cluster from this bit on.


class Memory:
    def __init__(self, name, data, regions, base=0, races=None):
        """`data` is the bytes from address `base` on, and `regions` the start and size of each part that exists."""
        self.name, self.data, self.base, self.races = name, data, base, races
        regions = sorted([(-(2**63), 0), *regions])
        self.starts = np.array([start for start, _ in regions])
        self.ends = np.maximum.accumulate([start + size for start, size in regions])
        self.views = {size: data[: len(data) // size * size].view(f"u{size}") for size in (1, 2, 4, 8)}

    def check(self, addresses, size, alignment):
        outside = addresses > self.ends[self.starts.searchsorted(addresses, "right") - 1] - size
        if np.count_nonzero(outside):
            raise ContractError(f"{size} bytes at {np.extract(outside, addresses)[0]:#x} are outside {self.name}")
        if np.count_nonzero(misplaced := addresses & (alignment - 1)):
            raise ContractError(f"{np.extract(misplaced, addresses)[0]:#x} is not aligned to {alignment} bytes")

    def _locate(self, addresses, size, count):
        self.check(addresses, size * count, size * count)
        return ((addresses - self.base) // size)[:, None] + np.arange(count)

    def read(self, actor, addresses, size, count=1):
        """Returns a row of `count` unsigned items for each address. With no `actor`, the access cannot race."""
        places = self._locate(addresses, size, count)
        if self.races and actor:
            self.races.read(actor, addresses, size * count)
        return self.views[size][places]

    def write(self, actor, addresses, values):
        size, count = values.itemsize, values.shape[1]
        places = self._locate(addresses, size, count)
        if self.races and actor:
            self.races.write(actor, addresses, size * count)
        self.views[size][places] = values
        if np.count_nonzero(self.views[size][places] != values):
            raise ContractError("race: lanes store different values to one address")


def map_tensors(regions, name="the tensors of the call"):
    """Global memory is this process's own, so a kernel works on the tensors where they lie."""
    base, end = min(regions)[0] // 8 * 8, max(map(sum, regions))
    data = np.frombuffer((ctypes.c_char * (end - base + 8)).from_address(base), np.uint8)
    return Memory(name, data, regions, base)


def swizzle(addresses, width):
    """Permutes the 16-byte units of rows that are `width` bytes wide."""
    return addresses ^ (addresses >> 3 & width - 16)
