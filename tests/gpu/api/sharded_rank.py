"""One of the ranks that `torchrun` starts: runs its shard of each case in a folder, and saves the results there."""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from fla.ops.cp import build_cp_context
from fla.ops.kda import chunk_kda
from torch import distributed

import cula
from tests.emulator import emulate
from tests.gradients import differentiate
from tests.inputs import PER_TOKEN


def own_tokens(tokens, layout, rank, ranks):
    if layout == "contiguous":
        return torch.arange(tokens).view(ranks, -1)[rank]
    return torch.arange(tokens).view(2 * ranks, -1)[[rank, -1 - rank]].flatten()


def run_shard(inputs, out_gradient, layout):
    rows = own_tokens(out_gradient.shape[1], layout, distributed.get_rank(), distributed.get_world_size())
    context = build_cp_context(inputs["cu_seqlens"], distributed.group.WORLD, layout=layout)
    outputs = []

    def forward(**call):
        with mock.patch("fla.ops.kda.chunk.ChunkKDAFunction", None):  # so that it cannot run on FLA's kernels
            results = chunk_kda(**call, cp_context=context)
        outputs.append(results[0].detach())
        return results

    own = inputs | {name: inputs[name][:, rows] for name in PER_TOKEN}
    return differentiate(own, (out_gradient[:, rows], None), forward) | {"o": outputs[0], "rows": rows}


def main(folder):
    distributed.init_process_group("gloo")
    cula.integrations.fla.enable()
    cases = torch.load(folder / "cases.pt")
    with nullcontext() if torch.cuda.is_available() else emulate(races=False):
        results = [run_shard(*case) for case in cases]
    torch.save(results, folder / f"{distributed.get_rank()}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
