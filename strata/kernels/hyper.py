"""Hyper-connections: a hidden row is `num_streams` streams of `width`, which a block reads as one and writes to all.

A read is three launches: `exchange`, the product with `down`, and `mix`. The streams enter that product with their
gains but without their norms' scales, and each is summed apart. `mix` applies the scales, so no launch has to wait for
a sum over a whole stream.
"""

from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.activations import block_writer, put_block
from strata.kernels.elementary import inverse_root, sigmoid, silu
from strata.kernels.experts import Mixture, mixer
from strata.kernels.lanes import (
    Bytes,
    Float,
    Floats,
    Int,
    Reals,
    Registers,
    Shared,
    Words,
    await_earlier,
    float_registers,
    fma,
    group,
    group_barrier,
    lane,
    load,
    minimum,
    num_teams,
    row_at,
    shared,
    span,
    spread,
    store,
    sum_across,
    team,
    uniform,
    uniform_registers,
    unit,
    where,
)
from strata.kernels.matrix import summer
from strata.kernels.segments import FLOAT_TYPES
from strata.kernels.sizes import BLOCK, LANES, ROW_COUNT


@device_func
def _no_weights(weights: Registers, mixture: Mixture, row: Int) -> None:
    pass


@device_func
def _plain(weights: Registers, mixture: Mixture, row: Int, width: Int, i: Int) -> Floats:
    return load(row_at(mixture[0], row, width), i)


def exchange(num_streams: int, num_used: int = 0, has_shared: bool = False) -> Any:
    """If it `writes`, each stream += its share * a block's result. If it `reads`, it then encodes gains * streams.

    The result is `outputs`, or with `num_used` a mixture of experts. `shares` has rows of whole blocks, and `squares`
    gets the sum of squares of each block of each stream. One team takes `step` blocks of all a row's streams.
    """
    weigh, result = mixer(num_used, has_shared) if num_used else (_no_weights, _plain)
    num_weights, share_stride = num_used + 1, -(-num_streams // BLOCK) * BLOCK
    num_values = 2 * num_streams

    @kernel
    def exchange(
        outputs: Reals,
        scores: Reals,
        shared_outputs: Reals,
        shared_gates: Reals,
        gate_stride: Int,
        rows: Words,
        hidden: Reals,
        shares: Reals,
        width: Int,
        step: Int,
        writes: Int,
        reads: Int,
        gains: Reals,
        squares: Reals,
        floats: Reals,
        float_panel: Int,
        int8s: Reals,
        int8_panel: Int,
    ) -> None:
        num_blocks = width // BLOCK
        steps = (num_blocks + step - 1) // step
        row, start = unit() // steps, unit() % steps * step
        if row >= rows[ROW_COUNT]:
            return
        mixture, weights = (outputs, scores, shared_outputs, shared_gates, gate_stride), float_registers(num_weights)
        streams = row_at(hidden, row * num_streams, width)
        values = float_registers(num_values)
        gained = float_registers(num_values)
        weigh(weights, mixture, row)
        for block in span(start, minimum(start + step, num_blocks)):
            for n in range(num_values):
                at = width * (n // 2) + block * BLOCK + n % 2 * LANES
                values[n], gained[n] = load(streams, at), load(gains, at) if reads != 0 else spread(0.0)
            if writes != 0:
                first = result(weights, mixture, row, width, block * BLOCK)
                second = result(weights, mixture, row, width, block * BLOCK + LANES)
                for n in range(num_values):
                    values[n] = fma(shares[row * share_stride + n // 2], second if n % 2 else first, values[n])
                    store(streams, width * (n // 2) + block * BLOCK + n % 2 * LANES, values[n])
            if reads != 0:
                for c in range(num_streams):
                    low, high, place = values[2 * c], values[2 * c + 1], num_blocks * c + block
                    squares[row * num_streams * num_blocks + place] = sum_across(fma(high, high, low * low))
                    out = floats, float_panel, int8s, int8_panel
                    put_block(out, row, place, num_streams * num_blocks, low * gained[2 * c], high * gained[2 * c + 1])

    return exchange


def mix(weight_type: str, columns: int, rolled: bool, sets: int, num_streams: int, width: int, rank: int) -> Any:
    """Encode the mean over the streams of sigmoid(up @ silu(low / C)) * rms(stream), and write the streams' `shares`.

    `lows` has each stream's product with `down`: `rank` values, then any that decide the shares, `num_low_blocks` in
    all. One group takes `step` blocks of all the streams, for a panel of rows.
    """
    request, sum_rows, block_bytes, x_words = summer(weight_type, 1, columns, rolled, sets)
    put_low = block_writer("f32" if weight_type in FLOAT_TYPES else "int8")
    num_blocks, rank_blocks, share_stride = width // BLOCK, rank // BLOCK, -(-num_streams // BLOCK) * BLOCK
    tile_bytes, num_tiles, mean = rank_blocks * block_bytes, 2 * num_streams, 1 / num_streams
    x_room = columns * rank_blocks * x_words
    gate_room = num_tiles * columns * LANES
    scale_room = columns * num_streams * LANES

    @device_func
    def scale_of(squares: Reals, epsilon: Float) -> Float:
        total = spread(0.0)
        for i in range(0, num_blocks, LANES):
            total += where(lane() + i < num_blocks, load(squares, i), 0.0)
        return inverse_root(fma(sum_across(total), 1 / width, epsilon))

    @device_func
    def tile_of(weights: Bytes, block: Int, tile: Int) -> Bytes:
        """`tile` counts the halves of that block in each stream."""
        return row_at(weights, (tile // 2 * num_blocks + block) * 2 + tile % 2, tile_bytes)

    @device_func
    def mixed(gates: Shared, scales: Shared, hidden: Reals, gains: Reals, i: Int) -> Floats:
        total = spread(0.0)
        for c in range(num_streams):
            normed = load(hidden, i + c * width) * load(gains, i + c * width) * load(scales, c * LANES)
            total = fma(sigmoid(load(gates, 2 * c * columns * LANES)), normed, total)
        return total * mean

    @kernel
    def mix(
        rows: Words,
        weights: Bytes,
        grid: Words,
        lows: Reals,
        squares: Reals,
        hidden: Reals,
        gains: Reals,
        shares: Reals,
        num_low_blocks: Int,
        epsilon: Float,
        panel: Int,
        num_panels: Int,
        step: Int,
        floats: Reals,
        float_panel: Int,
        int8s: Reals,
        int8_panel: Int,
    ) -> None:
        start, first_row = group() // num_panels * step, group() % num_panels * panel
        request(tile_of(weights, start, team() % sets), uniform(tile_bytes), uniform(rank_blocks))
        await_earlier()
        live = minimum(rows[ROW_COUNT] - first_row, panel)
        if live <= 0:
            return
        x, gates, scales, offsets = shared(x_room), shared(gate_room), shared(scale_room), uniform_registers(columns)
        for n in span(team(), live * num_low_blocks, num_teams()):
            column, block = n // num_low_blocks, n % num_low_blocks
            first, second, found = spread(0.0), spread(0.0), float_registers(num_streams)
            for c in range(num_streams):
                stream = (first_row + column) * num_streams + c
                scale = scale_of(squares + stream * num_blocks, epsilon)
                low = row_at(lows, stream * num_low_blocks + block, BLOCK)
                first, second = fma(scale, load(low, 0), first), fma(scale, load(low, LANES), second)
                found[c] = scale
            if block == 0:
                for c in range(num_streams):
                    store(scales, (column * num_streams + c) * LANES, found[c])
            if block < rank_blocks:
                put_low(
                    x,
                    column,
                    block,
                    uniform(rank_blocks),
                    uniform(columns),
                    silu(first * mean),
                    silu(second * mean),
                )
            elif start == 0:
                mine = shares + ((first_row + column) * share_stride + (block - rank_blocks) * BLOCK)
                store(mine, 0, 2.0 * sigmoid(first * mean))
                store(mine, LANES, 2.0 * sigmoid(second * mean))
        for c in range(columns):
            offsets[c] = c * x_words

        for block in span(start, minimum(start + step, num_blocks)):
            group_barrier()
            for tile in span(0, num_tiles, sets):
                inputs = x, uniform(columns * x_words), offsets, live
                mine_up = tile_of(weights, block, tile + team() % sets), uniform(tile_bytes), grid
                sum_rows(gates + tile * columns * LANES, mine_up, inputs, uniform(rank_blocks))
            for column in span(team(), live, num_teams()):
                row = row_at(hidden, first_row + column, num_streams * width)
                own_scales = scales + column * num_streams * LANES
                first = mixed(gates + column * LANES, own_scales, row, gains, block * BLOCK)
                second = mixed(gates + (columns + column) * LANES, own_scales, row, gains, block * BLOCK + LANES)
                out = floats, float_panel, int8s, int8_panel
                put_block(out, first_row + column, block, uniform(num_blocks), first, second)

    return mix
