"""Runs one launch: makes its clusters, CTAs and warps, and interleaves them in a seeded order."""

import functools
import itertools
import math
import random
import re
from typing import NamedTuple

import numpy as np

from cula._device.ptx import WARP
from tests.emulator import arithmetic, copies, loads, matrices, synchronisation  # noqa: F401  They register steps.
from tests.emulator.memory import RANK_SHIFT, Memory
from tests.emulator.program import Program
from tests.emulator.races import LANES, Races
from tests.emulator.warp import Warp
from tests.kernels.contracts.barriers import ContractError, Rules
from tests.kernels.contracts.ptx import parse_kernel

_SHARED_START = 1024  # The hardware keeps what is below.
_PARAMETER_SPACING = 128
_GARBAGE = 0x7FFF_7F01_7FFF_7F01  # NaN as a float, far away as an address, and true as a predicate
_CHANCE_TO_REORDER = 0.2


class Settings(NamedTuple):
    sms: int
    races: bool
    random: random.Random
    chance_of_late: float

    @classmethod
    def from_seed(cls, seed, sms, races=True):
        return cls(sms, races, random.Random(seed), {0: 1, 1: 0}.get(seed, 0.5))


@functools.lru_cache(maxsize=16)
def _translate(ptx, entry):
    return Program(parse_kernel(ptx, entry))


def _indices(sizes):
    return [index[::-1] for index in itertools.product(*map(range, reversed(sizes)))]


def _name_axes(**vectors):
    return {f"%{name}.{axis}": x for name, vector in vectors.items() for axis, x in zip("xyz", vector, strict=True)}


class Grid:
    def __init__(self, ptx, launch, registers, memory, settings, settled=None):
        """`settled` is the part of `memory` that an early launch may use before it waits."""
        self.settled, self.has_waited = settled, not launch.early
        self.launch, self.registers, self.memory, self.settings = launch, registers, memory, settings
        self.program, self.warps = _translate(ptx, launch.entry), math.prod(launch.block) // WARP
        self.late = []  # asynchronous effects that happen only when no warp can go on

        places = range(0, _PARAMETER_SPACING * len(launch.parameters), _PARAMETER_SPACING)
        self.arguments = dict(zip(places, launch.parameters, strict=True))
        scalars = {place: x.tobytes() for place, x in self.arguments.items() if isinstance(x, np.generic)}
        data = np.frombuffer(b"".join(scalars.get(place, b"").ljust(_PARAMETER_SPACING) for place in places), np.uint8)
        self.parameters = Memory("the scalar parameters", data, [(place, len(x)) for place, x in scalars.items()])

        self.symbols = dict(zip(self.program.parameters, places, strict=True))
        self.first_registers = np.full((len(self.program.rows), WARP), _GARBAGE, np.uint64)
        self.specials = {}
        for name, row in self.program.rows.items():
            if isinstance(name, int) or name in self.symbols:
                self.first_registers[row] = self.symbols.get(name, name) % 2**64
            elif not re.fullmatch(r"%(p|r|rs|rd|f|fd)\d+|_|[a-zA-Z]\w*", name):
                self.specials[row] = "shared" if name.startswith("__dynamic_shmem") else name

    def is_late(self):
        return self.settings.random.random() < self.settings.chance_of_late

    @np.errstate(all="ignore")
    def run(self):
        draw, launch = self.settings.random, self.launch
        waiting = _indices([size // step for size, step in zip(launch.grid, launch.cluster, strict=True)])
        draw.shuffle(waiting)
        running = []  # The first warp that can go on does, so some get far ahead and others fall far behind.

        def start_cluster():
            for warp in Cluster(self, waiting.pop()).warps if waiting else ():
                running.insert(draw.randint(0, len(running)), warp)

        for _ in range(max(self.settings.sms // math.prod(launch.cluster), 1)):
            start_cluster()
        while running or self.late:
            warp = next((warp for warp in running if not warp.condition or warp.condition()), None)
            if warp is None and not self.late:
                faults = [fault for cta in {warp.cta: None for warp in running} for fault in cta.rules.unfinished()]
                raise ContractError("\n".join(["deadlock", *faults, *sorted(map(Warp.describe, running))]))
            if warp is None:
                self.late.pop(draw.randrange(len(self.late)))()
            elif not self._advance(warp):
                running.remove(warp)
                if not any(other.alive for other in warp.cta.cluster.warps):
                    start_cluster()
            elif draw.random() < _CHANCE_TO_REORDER:
                running.remove(warp)
                running.insert(draw.randint(0, len(running)), warp)
        if not self.has_waited:
            raise ContractError("the kernel may end before the previous one: no CTA runs griddepcontrol.wait")

    def _advance(self, warp):
        """Runs a warp to its next synchronisation, and returns whether it has more to do."""
        try:
            warp.condition = next(warp.steps, None)
            if not any(other.alive for other in warp.cta.warps):
                warp.cta.exit()
        except ContractError as error:
            raise ContractError(f"{error}\nin {self.launch.entry[:40]}, {warp.describe()}") from None
        return warp.alive


class Cluster:
    def __init__(self, grid, index):
        launch, count = grid.launch, math.prod(grid.launch.cluster)
        self.grid, self.index = grid, index
        self.races = Races(count, count * grid.warps, _SHARED_START + launch.shared_bytes, grid.program.code)
        self.data = np.empty((count - 1 << RANK_SHIFT) + _SHARED_START + launch.shared_bytes, np.uint8)
        self.ctas = [Cta(self, rank, place) for rank, place in enumerate(_indices(launch.cluster))]
        self.warps = [warp for cta in self.ctas for warp in cta.warps]
        self.map_running_ctas()

    def map(self, name, ctas):
        races = self.races if self.grid.settings.races else None
        return Memory(name, self.data, [cta.region for cta in ctas], races=races)

    def map_running_ctas(self):
        running = [cta for cta in self.ctas if not cta.exited]
        self.shared = self.map("the shared memory of the cluster's CTAs that have not exited", running)


class Cta:
    def __init__(self, cluster, rank, place):
        grid, launch = cluster.grid, cluster.grid.launch
        self.grid, self.cluster, self.rank = grid, cluster, rank
        self.index = tuple(map(int, np.multiply(cluster.index, launch.cluster) + place))
        self.rules, self.votes, self.waiting_places = Rules(grid.warps, grid.registers), {}, {}
        self.exited, self.too_early = False, launch.early
        start = (rank << RANK_SHIFT) + _SHARED_START
        self.region = start, launch.shared_bytes
        cluster.data[start : start + launch.shared_bytes] = 0xFF
        self.shared = cluster.map("the launch's shared memory", [self])

        specials = {"shared": start, "%laneid": LANES, "%dynamic_smem_size": launch.shared_bytes}
        specials |= {"%cluster_ctarank": rank, "%cluster_nctarank": math.prod(launch.cluster)}
        specials |= _name_axes(ntid=launch.block, ctaid=self.index, nctaid=launch.grid, clusterid=cluster.index)
        specials |= _name_axes(cluster_ctaid=place, cluster_nctaid=launch.cluster)
        specials |= _name_axes(nclusterid=np.floor_divide(launch.grid, launch.cluster))
        self.warps = []
        for index in range(grid.warps):
            specials |= _name_axes(tid=np.unravel_index(index * WARP + LANES, launch.block, order="F"))
            registers = grid.first_registers.copy()
            for row, name in grid.specials.items():
                if name not in specials:
                    raise NotImplementedError(f"not emulated: the operand {name}")
                registers[row] = specials[name]
            self.warps.append(Warp(self, index, registers))

    def memory(self, space):
        if space == "global":
            if self.too_early and not self.grid.settled:
                raise ContractError("global memory is used before griddepcontrol.wait")
            return self.grid.settled if self.too_early else self.grid.memory
        if space == "shared::cluster":
            return self.cluster.shared
        return self.shared if space.startswith("shared") else self.grid.parameters

    def exit(self):
        for groups in (groups for warp in self.warps for groups in warp.groups.values()):
            if groups.unawaited:
                raise ContractError(f"the CTA exits without waiting for {groups.unawaited[1]}")
        self.rules.check_end()
        if len(self.cluster.ctas) > 1:
            self.cluster.races.check_exit(self.rank, [warp.clocks for warp in self.warps])
        self.exited = True
        self.cluster.map_running_ctas()
