"""The language of the kernels, which are written for a team of 16 lanes.

A team is a sub-group on an Intel GPU, half a warp on NVIDIA, and SIMD vectors on a CPU. Teams form a group, which is a
work-group or a thread block. `Ints` and `Floats` hold a number for each lane; `Int` and `Float` hold one for the team,
and only they may decide a branch. The names below annotate a kernel's parameters, for the compiler and for launches.
"""

# ruff: noqa: F401

from typing import Annotated, Any, TypeVar

from strata.kernels.backends import BACKEND
from strata.kernels.lanes.ahead import finish_copies, held_bytes, hold, settled, start_copy, store_four
from strata.kernels.lanes.arithmetic import (
    bits_of,
    dot,
    float_of_bits,
    float_of_half,
    fma,
    max_across,
    maximum,
    minimum,
    nibble_table,
    own,
    scaled_dot,
    signed_byte,
    spread,
    sqrt,
    sum_across,
    swap,
    swap_in_step,
    to_float,
    to_int,
    uniform,
    where,
)
from strata.kernels.lanes.control import (
    await_earlier,
    group,
    group_barrier,
    item,
    lane,
    num_teams,
    span,
    team,
    team_barrier,
    unhoisted,
    unit,
)
from strata.kernels.lanes.memory import (
    as_bfloats,
    as_bytes,
    as_halves,
    as_reals,
    as_words,
    float_registers,
    int_registers,
    interleaved_index,
    load,
    load_codes,
    load_interleaved,
    load_packed,
    pin_loads,
    prefetch,
    request_weights,
    row_at,
    shared,
    store,
    tally,
    uniform_registers,
)
from strata.kernels.lanes.values import FLOAT, FLOATS, INT, INTS, Pointer

IS_GPU, FEW_REGISTERS, LACKS_BYTE_SHUFFLE = BACKEND.is_gpu, BACKEND.has_few_registers, BACKEND.lacks_byte_shuffle
# For a long loop of constant length: unrolled only where registers hold all that it loads.
sweep: Any = span if FEW_REGISTERS else range

Int = Annotated[Any, INT]
Float = Annotated[Any, FLOAT]
Ints = Annotated[Any, INTS]
Floats = Annotated[Any, FLOATS]
Bytes = Annotated[Any, Pointer("int8")]
Words = Annotated[Any, Pointer("int32")]
Reals = Annotated[Any, Pointer("f32")]
_Pointer = TypeVar("_Pointer")
# A buffer that a launch may leave absent, since the kernel's options or other arguments then keep it from being read.
Maybe = Annotated[_Pointer, "may be null"]
Registers = Any
Shared = Any
