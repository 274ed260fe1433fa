"""TMA copies of whole tiles between a [batch, token, head, 128] tensor and shared memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import AddressSpace, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from cula._device.barriers import Barrier, sync_warp
from cula._device.ptx import asm, maximum, select
from cula._device.tiles import ROW_BYTES, Tile
from cula._plan.arguments import Tokens
from cula._plan.spec import CHUNK, HEAD_SIZE


class Place(NamedTuple):
    """A tile's first row in its tensor."""

    batch: Int32
    token: Int32
    head: Int32


class TensorMap(NamedTuple):
    atom: cute.CopyAtom
    coordinates: cute.Tensor


def _slab_layout(dtype: Any) -> Any:
    columns = ROW_BYTES * 8 // dtype.width
    return cute.make_layout((CHUNK, columns), stride=(columns, 1))


def _swizzle() -> Any:
    return cute.make_swizzle(3, 4, 3)


def make_tensor_map(
    tensor: Tokens, dtype: Any, batches: int, tokens: int, heads: int, store: bool = False
) -> TensorMap:
    """Runs on the host."""
    per_unit = 128 // dtype.width
    sizes = (maximum(tokens, 1), heads, batches)
    # PyTorch leaves the stride of a dimension of one arbitrary, and TMA would refuse it.
    token_stride, head_stride, batch_stride = (
        cute.assume(select(size > 1, stride, Int64(HEAD_SIZE)), divby=per_unit)
        for size, stride in zip(sizes, (tensor.token_stride, tensor.head_stride, tensor.batch_stride), strict=True)
    )
    layout = cute.make_layout((sizes[0], HEAD_SIZE, *sizes[1:]), stride=(token_stride, 1, head_stride, batch_stride))
    whole = cute.make_tensor(cute.make_ptr(dtype, tensor.address, AddressSpace.gmem, assumed_align=16), layout)
    operation = cpasync.CopyBulkTensorTileS2GOp() if store else cpasync.CopyBulkTensorTileG2SOp()
    slab = _slab_layout(dtype)
    made = cpasync.make_tiled_tma_atom(operation, whole, cute.make_composed_layout(_swizzle(), 0, slab), slab.shape)
    return TensorMap(made[0], made[1])


class Copy(NamedTuple):
    tensor: TensorMap
    dtype: Any
    place: Place
    tile: Tile

    def slabs(self) -> list[tuple[cute.Tensor, cute.Tensor]]:
        """The shared and the global side of each TMA instruction."""
        layout = _slab_layout(self.dtype)
        rows = cute.domain_offset(
            (self.place.token, 0), self.tensor.coordinates[None, None, self.place.head, self.place.batch]
        )
        sides = []
        for index in range(HEAD_SIZE // layout.shape[1]):
            pointer = cute.make_ptr(self.dtype, self.tile.slab(index), AddressSpace.smem, assumed_align=1024)
            shared = cute.make_tensor(cute.recast_ptr(pointer, _swizzle(), self.dtype), layout)
            box = cute.local_tile(rows, layout.shape, (0, index))
            grouped = (cute.group_modes(side, 0, 2) for side in (shared, box))
            sides.append(cpasync.tma_partition(self.tensor.atom, 0, cute.make_layout(1), *grouped))
        return sides


def load_tiles(copies: Sequence[Copy], barrier: Barrier) -> None:
    """Starts the copies, and makes `barrier` wait for exactly their bytes. Call it from a whole warp."""
    transfers = [(copy, *sides) for copy in copies for sides in copy.slabs()]
    barrier.expect(sum(cute.size_in_bytes(copy.dtype, shared.layout) for copy, shared, _ in transfers))
    pointer = cute.make_ptr(Int64, barrier.address, AddressSpace.smem)
    for copy, shared, box in transfers:
        cute.copy(copy.tensor.atom, box, shared, tma_bar_ptr=pointer)


def store_tile(copy: Copy) -> None:
    """Call it from a whole warp, which must `await_stores` before the tile is overwritten or the CTA ends."""
    slabs = copy.slabs()
    with cute.arch.elect_one():
        for shared, box in slabs:
            cute.copy(copy.tensor.atom, shared, box)
        asm("cp.async.bulk.commit_group;")


def await_stores() -> None:
    asm("cp.async.bulk.wait_group.read 0;")
    sync_warp()


def prefetch_tensor_maps(tensors: Sequence[TensorMap | None]) -> None:
    for tensor in filter(None, tensors):
        cpasync.prefetch_descriptor(tensor.atom)
