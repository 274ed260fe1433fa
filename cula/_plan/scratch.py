"""How much scratch a call needs and where its parts lie. Shapes alone decide: the host never reads `cu_seqlens`."""

import functools
from typing import NamedTuple

from cula._plan.spec import CHUNK, HEAD_SIZE

MATRIX_BYTES = HEAD_SIZE * HEAD_SIZE * 4
HANDOFF_BYTES = MATRIX_BYTES + 128  # a state, then its flag
RECORD_BYTES = 32  # of every table's entries

SHORTEST_SEGMENT = 4  # in chunks
SHORTEST_WORTH_SPLITTING = 24 * CHUNK  # below this, a plan, a second round and a merge cost about what a split saves


class Scratch(NamedTuple):
    """The address of each part. The planner fills the tables."""

    handoffs: int
    maps: int
    summary: int
    cuts: int
    splits: int
    passes: int
    spans: int
    end: int


def lay_out(start: int, sequences: int, ctas: int, map_capacity: int) -> Scratch:
    """Works on Python's integers and on the DSL's, if those are 64 bits wide."""
    sizes = (
        ctas * HANDOFF_BYTES,
        map_capacity * MATRIX_BYTES,
        RECORD_BYTES,
        (ctas + 1) * RECORD_BYTES,
        map_capacity * RECORD_BYTES,
        map_capacity * RECORD_BYTES,
        (sequences + map_capacity) * RECORD_BYTES,
    )
    addresses = [start]
    for size in sizes:
        addresses.append(addresses[-1] + size)
    return Scratch(*addresses)


@functools.lru_cache(maxsize=1024)
def size_scratch(
    tokens: int, sequences: int, heads: int, packed: bool, split: bool | None, ctas: int
) -> tuple[int, int]:
    """Returns the bytes of scratch and its capacity in maps. A call that gets no scratch needs no plan."""
    if split is None:
        fewest_long_jobs = heads if packed else heads * sequences
        map_capacity = ctas if tokens >= SHORTEST_WORTH_SPLITTING and 2 * fewest_long_jobs <= ctas else 0
    elif split:
        splittable = tokens // ((2 * SHORTEST_SEGMENT - 1) * CHUNK + 1)
        map_capacity = splittable and max(ctas, heads * (min(sequences, splittable) if packed else sequences))
    else:
        map_capacity = 0
    if not map_capacity and sequences * heads <= ctas:
        return 0, 0
    return lay_out(0, sequences, ctas, map_capacity).end, map_capacity
