"""PLE: a row's n-gram embedding enters each stream through a gate, and again through a dilated convolution."""

from typing import Any

from numba_dpex import kernel

from strata.kernels.activations import sum_of_squares
from strata.kernels.elementary import sigmoid, silu
from strata.kernels.history import earlier
from strata.kernels.lanes import (
    Float,
    Int,
    Reals,
    Words,
    fma,
    load,
    maximum,
    minimum,
    row_at,
    span,
    spread,
    sqrt,
    store,
    sum_across,
    to_float,
    unit,
    where,
)
from strata.kernels.sizes import BLOCK, LANES, ROW_COUNT


def inject() -> Any:
    """Each stream += gate * value, and `injected` is the RMS norm of what was added. One team takes a stream.

    A row of `projected` is [a key for each stream ; value]. The gate grows with the product of the normed key and the
    normed stream. `gains` is (3, streams, width): the key's, the stream's and the result's.
    """

    @kernel
    def inject(
        rows: Words,
        projected: Reals,
        gains: Reals,
        hidden: Reals,
        injected: Reals,
        num_streams: Int,
        width: Int,
        epsilon: Float,
    ) -> None:
        row, index, size = unit() // num_streams, unit() % num_streams, to_float(width)
        if row >= rows[ROW_COUNT]:
            return
        keys, stream = row_at(projected, row, (num_streams + 1) * width), row_at(hidden, unit(), width)
        key, value, gain = keys + index * width, keys + num_streams * width, gains + index * width
        products = spread(0.0)
        for i in span(0, width, LANES):
            products = fma(
                load(key, i) * load(gain, i), load(stream, i) * load(gain, num_streams * width + i), products
            )
        norms = sqrt(sum_of_squares(key, width) / size + epsilon) * sqrt(sum_of_squares(stream, width) / size + epsilon)
        score = spread(sum_across(products) / (norms * sqrt(size)))
        root = sqrt(maximum(1e-6, maximum(-score, score)))
        gate = sigmoid(where(score < 0.0, -root, where(score == 0.0, 0.0, root)))
        scale = gate / sqrt(gate * gate * (sum_of_squares(value, width) / size) + epsilon)
        out = row_at(injected, unit(), width)
        for i in span(0, width, LANES):
            store(stream, i, fma(gate, load(value, i), load(stream, i)))
            store(out, i, load(value, i) * scale * load(gain, 2 * num_streams * width + i))

    return inject


def convolve() -> Any:
    """hidden += silu(causal convolution of `injected`), whose taps, (num_taps, count), are `dilation` positions apart.

    One team takes `step` blocks of a row.
    """

    @kernel
    def convolve(
        rows: Words,
        injected: Reals,
        stride: Int,
        rings: Reals,
        ring_rows: Int,
        count: Int,
        taps: Reals,
        hidden: Reals,
        num_taps: Int,
        dilation: Int,
        step: Int,
    ) -> None:
        steps = (count // BLOCK + step - 1) // step
        row, start = unit() // steps, unit() % steps * step * BLOCK
        if row >= rows[ROW_COUNT]:
            return
        past, out = (rows, injected, stride, rings, ring_rows, count), row_at(hidden, row, count)
        for i in span(start, minimum(start + step * BLOCK, count), LANES):
            total = spread(0.0)
            for tap in span(num_taps):
                total = fma(load(taps, tap * count + i), earlier(past, row, (num_taps - 1 - tap) * dilation, i), total)
            store(out, i, load(out, i) + silu(total))

    return convolve
