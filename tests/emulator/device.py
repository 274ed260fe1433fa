"""Puts the emulator in the GPU's place, under the public API."""

import contextlib
import ctypes
import functools
import os
import sys
from unittest import mock

import torch

from cula._api import shortcuts
from cula._api.checks import check_device
from cula._api.layout import extent
from cula._launch.tensors import allocate, describe_device
from cula._runtime.cache import load_kernel
from tests.emulator.grid import Grid, Settings
from tests.emulator.host import trace_launches
from tests.emulator.memory import map_tensors
from tests.kernels.compiled import inspect


@contextlib.contextmanager
def emulate(arch="sm_90a", mma="", sms=2, seed=0, races=True, edit=lambda ptx: ptx):
    """Yields a list that gets each `host.Launch`.

    `mma` is the value of CULA_MMA. `seed` orders the CTAs and warps, and times the asynchronous operations: under 0 all
    take effect as late as they may, under 1 at once, and otherwise each either way.
    `edit` changes the PTX before it runs.
    """
    settings = Settings.from_seed(seed, sms, races)
    launches, tensors, data_ptr = [], [], torch.Tensor.data_ptr

    def note_address(tensor):
        """A kernel is given bare addresses, so this is where their extents are learnt."""
        tensors.append(tensor)
        return data_ptr(tensor)

    def run(spec, *arguments):
        inspection, scalars = inspect(spec), list(_flatten(arguments))
        regions = [(data_ptr(x), extent(x)) for x in tensors if data_ptr(x) in scalars and x.numel()]
        ptx, settled = edit(inspection.ptx), None
        for launch in trace_launches(inspection.host, scalars):
            launches.append(launch)
            before = {region: ctypes.string_at(*region) for region in regions}
            Grid(ptx, launch, inspection.registers(launch), map_tensors(regions), settings, settled).run()
            # All earlier work has ended when a plain launch starts, so only what that one changes is in flux.
            unchanged = [region for region in regions if ctypes.string_at(*region) == before[region]]
            settled = None if launch.early else map_tensors(unchanged, "what may be used before griddepcontrol.wait")
        tensors.clear()

    stand_ins = [
        (load_kernel, lambda spec: functools.partial(run, spec)),
        (check_device, lambda device: None),
        (describe_device, lambda index: (arch, sms)),
        (allocate, lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype)),
        (data_ptr, note_address),
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, CULA_MMA=mma))
        stack.enter_context(mock.patch.object(shortcuts, "_shortcuts", {}))
        stack.enter_context(mock.patch.object(torch.Tensor, "data_ptr", note_address))
        stack.enter_context(mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, create=True))
        stack.callback(torch._C._set_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch._C._set_deterministic_algorithms(True)  # under which `empty` fills its tensor with NaN
        stack.callback(_replace_in_cula, [pair[::-1] for pair in stand_ins])
        _replace_in_cula(stand_ins)
        yield launches


def _flatten(arguments):
    for argument in arguments:
        yield from (argument,) if isinstance(argument, int | float) else _flatten(argument)


def _replace_in_cula(pairs):
    """Rebinds every name under which cuLA has imported these objects, and forgets the kernels that it has chosen."""
    replacements = {id(old): new for old, new in pairs}
    for module in [module for name, module in sys.modules.items() if name.startswith("cula.")]:
        for name, value in list(vars(module).items()):
            if id(value) in replacements:
                setattr(module, name, replacements[id(value)])
            elif module.__name__.startswith("cula._launch") and hasattr(value, "cache_clear"):
                value.cache_clear()
