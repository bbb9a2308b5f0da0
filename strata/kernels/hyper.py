"""Hyper-connections: a hidden row is `num_streams` streams of `width`, which a block reads as one and writes to all.

`injects` are rows of `inject_stride`, whose first values decide how much of a block's `result` each stream takes.
"""

from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.activations import block_writer, square_summer
from strata.kernels.elementary import sigmoid
from strata.kernels.lanes import (
    Float,
    Floats,
    Int,
    Reals,
    Words,
    fma,
    group,
    load,
    minimum,
    num_teams,
    row_at,
    span,
    spread,
    sqrt,
    store,
    team,
    to_float,
    unit,
)
from strata.kernels.sizes import BLOCK, LANES, ROW_COUNT

Stream = tuple[Reals, Reals, Floats]


@device_func
def _stream(
    hidden: Reals, result: Reals, injects: Reals, inject_stride: Int, index: Int, num_streams: Int, width: Int
) -> Stream:
    """Stream `index` of the pass, its row's result, and the weight with which it takes that."""
    row = index // num_streams
    inject = spread(row_at(injects, row, inject_stride)[index % num_streams])
    return row_at(hidden, index, width), row_at(result, row, width), 2.0 * sigmoid(inject / to_float(num_streams))


@device_func
def _as_stored(stream: Stream, i: Int) -> Floats:
    return load(stream[0], i)


@device_func
def _written(stream: Stream, i: Int) -> Floats:
    return fma(stream[2], load(stream[1], i), load(stream[0], i))


def write() -> Any:
    """Each stream += its weight * result. One team takes `step` blocks of a stream."""

    @kernel
    def write(
        rows: Words,
        hidden: Reals,
        result: Reals,
        injects: Reals,
        inject_stride: Int,
        num_streams: Int,
        width: Int,
        step: Int,
    ) -> None:
        steps = (width // BLOCK + step - 1) // step
        index, start = unit() // steps, unit() % steps * step * BLOCK
        if index < rows[ROW_COUNT] * num_streams:
            stream = _stream(hidden, result, injects, inject_stride, index, num_streams, width)
            for i in span(start, minimum(start + step * BLOCK, width), LANES):
                store(stream[0], i, _written(stream, i))

    return write


def norm(encoding: str, writes: bool) -> Any:
    """Each stream through its own RMS norm, to `normed` and as a matrix's input. One group takes a stream.

    If it `writes`, it first does what `write` does.
    """
    put_block, value = block_writer(encoding), _written if writes else _as_stored
    sum_squares = square_summer(value)

    @kernel
    def norm(
        rows: Words,
        hidden: Reals,
        result: Reals,
        injects: Reals,
        inject_stride: Int,
        num_streams: Int,
        width: Int,
        gains: Reals,
        normed: Reals,
        out: Reals,
        epsilon: Float,
        panel: Int,
    ) -> None:
        index, num_blocks = group(), width // BLOCK
        if index >= rows[ROW_COUNT] * num_streams:
            return
        stream = _stream(hidden, result, injects, inject_stride, index, num_streams, width)
        scale = 1.0 / sqrt(sum_squares(stream, width) / to_float(width) + epsilon)
        gain, mine = gains + index % num_streams * width, row_at(normed, index, width)
        for block in span(team(), num_blocks, num_teams()):
            i = block * BLOCK
            first, second = value(stream, i), value(stream, i + LANES)
            if writes:
                store(stream[0], i, first)
                store(stream[0], i + LANES, second)
            first, second = first * scale * load(gain, i), second * scale * load(gain, i + LANES)
            store(mine, i, first)
            store(mine, i + LANES, second)
            place = index % num_streams * num_blocks + block
            put_block(out, index // num_streams, place, num_streams * num_blocks, panel, first, second)

    return norm


def mix(encoding: str) -> Any:
    """out = the mean over the streams of sigmoid(gates) * normed. One team takes `step` blocks of a row."""
    put_block = block_writer(encoding)

    @device_func
    def mixed(gates: Reals, normed: Reals, i: Int, num_streams: Int, width: Int) -> Floats:
        total = spread(0.0)
        for at in span(i, num_streams * width, width):
            total = fma(sigmoid(load(gates, at)), load(normed, at), total)
        return total / to_float(num_streams)

    @kernel
    def mix(
        rows: Words, gates: Reals, normed: Reals, out: Reals, num_streams: Int, width: Int, step: Int, panel: Int
    ) -> None:
        num_blocks = width // BLOCK
        steps = (num_blocks + step - 1) // step
        row, start = unit() // steps, unit() % steps * step
        if row >= rows[ROW_COUNT]:
            return
        my_gates, my_normed = row_at(gates, row, num_streams * width), row_at(normed, row, num_streams * width)
        for block in span(start, minimum(start + step, num_blocks)):
            first = mixed(my_gates, my_normed, block * BLOCK, num_streams, width)
            second = mixed(my_gates, my_normed, block * BLOCK + LANES, num_streams, width)
            put_block(out, row, block, num_blocks, panel, first, second)

    return mix
