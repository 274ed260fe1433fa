"""The kernels' run-time arguments: addresses, strides and switches, in tuples that the host fills cheaply.

Dtypes and layouts of all but the large tensors are values here, so that they share one compiled kernel.
An absent tensor has address 0. Strides count bytes unless they say otherwise.
"""

import enum
from typing import Annotated, NamedTuple

Wide = Annotated[int, "64 bits"]  # a plain `int` is 32 bits on the device


class StateKind(enum.IntEnum):
    """Where a state comes from or goes to. The first four are user layouts: bit 0 is bf16, bit 1 is [K, V]."""

    FP32 = 0
    BF16 = 1
    FP32_TRANSPOSED = 2
    BF16_TRANSPOSED = 3
    SCRATCH = 4  # fp32, in the order of the registers that hold it
    HANDOFF = 5  # the same, and guarded by a flag: it passes between two running CTAs
    ZERO = 6
    NONE = 7


class Tokens(NamedTuple):
    """A tensor [batch, token, head, ...]. Strides count elements."""

    address: Wide
    batch_stride: Wide
    token_stride: Wide
    head_stride: Wide


class Numbers(NamedTuple):
    """A contiguous tensor of bf16 or fp32, or of int32 or int64."""

    address: Wide
    item_bytes: int


class States(NamedTuple):
    """A tensor [slot, head, 128, 128]."""

    address: Wide
    slot_stride: Wide
    kind: int


class Checkpoints(NamedTuple):
    offsets: Numbers
    per_sequence: int
    states: States
    stride: Wide
    """From one checkpoint of a sequence to its next."""


class Batch(NamedTuple):
    """The sequences of a call, and their states."""

    tokens: int
    """In each row of the batch."""
    sequences: int
    heads: int
    offsets: Numbers
    initial: States
    final: States
    has_initial: Wide
    slots: Numbers
    pool_size: Wide
    pad_index: Wide
    checkpoints: Checkpoints


class Recurrence(NamedTuple):
    """The parameters and switches. Lightning attention has only `rates`, `scale` and `heads_per_key`."""

    rates: Numbers
    """One for each head: KDA's `A_log`, or Lightning's `decay`."""
    dt_bias: Numbers
    lower_bound: float
    scale: float
    normalize: int
    beta_bytes: int
    beta_sigmoid: int
    beta_factor: float
    heads_per_key: int


class Operands(NamedTuple):
    q: Tokens
    k: Tokens
    v: Tokens
    g: Tokens
    beta: Tokens
    out: Tokens


class Schedule(NamedTuple):
    """What the host knows of the plan: its limits, and where it goes. With no scratch, each job gets a CTA."""

    scratch: Wide
    ctas: int
    map_capacity: int
    """The most jobs in the first round, each of which leaves one matrix. At 0, nothing is split."""
    force_split: int


class PrefillLayouts(NamedTuple):
    """All of a prefill call but its addresses."""

    operands: Operands
    batch: Batch
    recurrence: Recurrence
    schedule: Schedule


# How many addresses go with them: the scratch's, then those of the tensors that `plan_prefill` takes.
PREFILL_ADDRESSES = 16


class Decoding(NamedTuple):
    """What decode needs besides a `Batch` and a `Recurrence`."""

    gate: int
    """One bit, at its place in `Gate`: comparing numbers would compile to a jump table, which is a trip to memory."""
    gate_bytes: int
    in_place: int
    accepted: Numbers
    columns: int
    """The slots of each sequence, if a state is kept after every token; else 0."""
    slot_row_stride: Wide
    slot_column_stride: Wide
    """Both count elements."""


class Cache(NamedTuple):
    """A bf16 tensor [slot, channel, column] of a convolution's last inputs."""

    address: Wide
    slot_stride: Wide
    channel_stride: int
    column_stride: int


class Convolution(NamedTuple):
    cache: Cache
    weight: Numbers
    bias: Numbers


class Layer(NamedTuple):
    """What surrounds the recurrence in a model's layer."""

    q: Convolution
    k: Convolution
    v: Convolution
    width: int
    history: int
    """The columns that a step without drafts leaves in a cache."""
    cache_columns: int
    """0 if the caches are not written."""
    output_gate: Tokens
    norm_weight: Numbers
    norm_eps: float


class DecodeLayouts(NamedTuple):
    """All of a decode call but its addresses."""

    operands: Operands
    batch: Batch
    recurrence: Recurrence
    decoding: Decoding
    layer: Layer


# How many addresses go with them: the fields of `DecodeTensors`, then in a layer those of `LayerTensors`.
DECODE_TENSORS = 13
LAYER_TENSORS = 11
