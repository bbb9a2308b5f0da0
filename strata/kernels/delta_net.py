"""The gated delta net, in three launches: `convolve`, `advance` and `finish`.

A row of `projected` is [p ; z ; beta ; alpha], where p has `num_channels`: query heads, key heads, then value heads,
each of `head_size`. A row of `mixed` is p after convolution and norms, then a decay and a beta for each value head.

The stored state only ever moves through certain rows. Each slot has two rings, indexed by position: the latest rows of
p, which the convolution reaches back to, and the uncertain rows of `mixed`, which a later pass replays. `finish`
writes both, once nothing reads them any more.
"""

from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.activations import block_writer, sum_of_squares
from strata.kernels.elementary import exp, sigmoid, silu, softplus
from strata.kernels.history import earlier, keep
from strata.kernels.lanes import (
    Float,
    Floats,
    Int,
    Reals,
    Shared,
    Words,
    float_registers,
    fma,
    load,
    load_packed,
    minimum,
    row_at,
    shared,
    span,
    spread,
    sqrt,
    store,
    sum_across,
    team,
    to_float,
    uniform,
    unit,
    where,
)
from strata.kernels.sizes import (
    BLOCK,
    LANES,
    MAX_UNCERTAIN_ROWS,
    ROW_ABSORBED,
    ROW_CERTAIN,
    ROW_COUNT,
    ROW_END,
    ROW_POSITION,
    ROW_SLOT,
    ROW_WORDS,
)

# A sum over a head's keys is kept in this many parts, each with every fourth key, which are then added in pairs.
_PARTS = 4


def convolve(num_taps: int) -> Any:
    """mixed = silu(causal convolution of p), with queries and keys scaled to length 1 / sqrt(head_size) and 1.

    `taps` is (num_taps, num_channels), and `rates` is (2, value heads): the decay's factor, then alpha's bias. One team
    takes one head of one row.
    """

    @kernel
    def convolve(
        rows: Words,
        projected: Reals,
        projected_stride: Int,
        rings: Reals,
        ring_rows: Int,
        num_channels: Int,
        taps: Reals,
        rates: Reals,
        mixed: Reals,
        mixed_stride: Int,
        num_key_heads: Int,
        num_value_heads: Int,
        head_size: Int,
        beta_start: Int,
        alpha_start: Int,
        epsilon: Float,
    ) -> None:
        num_heads = 2 * num_key_heads + num_value_heads
        row, head = unit() // num_heads, unit() % num_heads
        if row >= rows[ROW_COUNT]:
            return
        past = rows, projected, projected_stride, rings, ring_rows, num_channels
        out, start, end = row_at(mixed, row, mixed_stride), head * head_size, (head + 1) * head_size
        squares = spread(0.0)
        for i in span(start, end, LANES):
            total = spread(0.0)
            for tap in range(num_taps):
                total = fma(load(taps + num_channels * tap, i), earlier(past, row, num_taps - 1 - tap, i), total)
            value = silu(total)
            squares = fma(value, value, squares)
            store(out, i, value)
        if head < 2 * num_key_heads:
            scale = 1.0 / sqrt((sum_across(squares) + epsilon) * to_float(where(head < num_key_heads, head_size, 1)))
            for i in span(start, end, LANES):
                store(out, i, load(out, i) * scale)
        elif (head - 2 * num_key_heads) % LANES == 0:
            first, padded = head - 2 * num_key_heads, num_value_heads + LANES - 1 & -LANES
            gates = row_at(projected, row, projected_stride) + first
            step = softplus(load(gates, alpha_start) + load(rates, padded + first))
            store(out, num_channels + first, exp(load(rates, first) * step))
            store(out, num_channels + padded + first, sigmoid(load(gates, beta_start)))

    return convolve


def advance(head_size: int, max_teams: int) -> Any:
    """The recurrence: for each row, S = decay * S + k (beta (v - decay * S'k))', and out = S'q.

    `state` is (slots, value heads, head_size / 16, head_size keys, 16). One team takes 16 value columns of one head
    through the rows that the slot kept from earlier passes and then through all its new ones. It reads the state once,
    and writes it once, as it stands after the last certain row.
    """
    tiles, cells = head_size // LANES, head_size * LANES
    room, step = max_teams * cells, LANES

    @device_func
    def absorb(s: Shared, query: Reals, key: Reals, value: Floats, decay: Float, beta: Float) -> Floats:
        parts = float_registers(_PARTS)
        for n in range(_PARTS):
            parts[n] = 0.0
        for i in span(0, head_size, step):
            for j in range(step):
                parts[j % _PARTS] = fma(load(s + i * LANES, j * LANES), load_packed(key + i, j), parts[j % _PARTS])
        change = (value - ((parts[0] + parts[1]) + (parts[2] + parts[3])) * decay) * beta
        for n in range(_PARTS):
            parts[n] = 0.0
        for i in span(0, head_size, step):
            for j in range(step):
                cell = fma(change, load_packed(key + i, j), load(s + i * LANES, j * LANES) * decay)
                store(s + i * LANES, j * LANES, cell)
                parts[j % _PARTS] = fma(cell, load_packed(query + i, j), parts[j % _PARTS])
        return (parts[0] + parts[1]) + (parts[2] + parts[3])

    @kernel
    def advance(
        rows: Words,
        mixed: Reals,
        kept: Reals,
        state: Reals,
        out: Reals,
        mixed_stride: Int,
        num_key_heads: Int,
        num_value_heads: Int,
        width: Int,
    ) -> None:
        row, tile, head = unit() % width, unit() // width % tiles, unit() // width // tiles
        if row >= rows[ROW_COUNT] or head >= num_value_heads:
            return
        mine = rows + row * ROW_WORDS
        slot, first, absorbed = mine[ROW_SLOT], mine[ROW_POSITION], mine[ROW_ABSORBED]
        if row > 0 and mine[ROW_SLOT - ROW_WORDS] == slot:
            return
        stored, s = row_at(state, (slot * num_value_heads + head) * tiles + tile, cells), shared(room) + team() * cells
        for i in span(0, cells, LANES):
            store(s, i, where(absorbed > 0, load(stored, i), 0.0))
        query, column = head % num_key_heads * head_size, head * head_size + tile * LANES
        key, value = query + num_key_heads * head_size, column + 2 * num_key_heads * head_size
        decay = (2 * num_key_heads + num_value_heads) * head_size + head
        beta = decay + (num_value_heads + LANES - 1 & -LANES)
        for position in span(absorbed, mine[ROW_END]):
            if position < first:
                x = row_at(kept, slot * MAX_UNCERTAIN_ROWS + position % MAX_UNCERTAIN_ROWS, mixed_stride)
            else:
                x = row_at(mixed, row + position - first, mixed_stride)
            result = absorb(s, x + query, x + key, load(x, value), x[decay], x[beta])
            if position >= first:
                store(row_at(out, row + position - first, num_value_heads * head_size), column, result)
            if position + 1 == mine[ROW_CERTAIN]:
                for i in span(0, cells, LANES):
                    store(stored, i, load(s, i))

    return advance


def finish(encoding: str, gate: str) -> Any:
    """out = rms(head; gain) * gate(z) as a matrix's input; and the rows that later passes need go to the rings.

    One team takes `step` blocks of a row, and a like share of its copying.
    """
    put_block, opened = block_writer(encoding), {"silu": silu, "sigmoid": sigmoid}[gate]

    @device_func
    def gated(heads: Reals, z: Reals, gain: Reals, i: Int, head_size: Int, epsilon: Float) -> Floats:
        squares = sum_of_squares(heads + (i - i % head_size), head_size)
        scale = 1.0 / sqrt(squares / to_float(head_size) + epsilon)
        return load(heads, i) * scale * load(gain, i % head_size) * opened(load(z, i))

    @kernel
    def finish(
        rows: Words,
        projected: Reals,
        projected_stride: Int,
        rings: Reals,
        ring_rows: Int,
        num_channels: Int,
        heads: Reals,
        mixed: Reals,
        gain: Reals,
        kept: Reals,
        out: Reals,
        mixed_stride: Int,
        z_start: Int,
        count: Int,
        head_size: Int,
        epsilon: Float,
        step: Int,
        panel: Int,
    ) -> None:
        num_blocks = (count + BLOCK - 1) // BLOCK
        steps = (num_blocks + step - 1) // step
        row, share = unit() // steps, unit() % steps
        if row >= rows[ROW_COUNT]:
            return
        mine, p, values = rows + row * ROW_WORDS, row_at(projected, row, projected_stride), row_at(heads, row, count)
        for block in span(share * step, minimum((share + 1) * step, num_blocks)):
            i = block * BLOCK
            first = gated(values, p + z_start, gain, i, head_size, epsilon)
            second = (
                gated(values, p + z_start, gain, i + LANES, head_size, epsilon) if i + LANES < count else spread(0.0)
            )
            put_block(out, row, block, num_blocks, panel, first, second)
        stretch = (mixed_stride // LANES + steps - 1) // steps * LANES
        start, end, position = share * stretch, (share + 1) * stretch, mine[ROW_POSITION]
        keep((rows, projected, projected_stride, rings, ring_rows, num_channels), row, start, end)
        if position >= mine[ROW_CERTAIN]:
            keep((rows, mixed, mixed_stride, kept, uniform(MAX_UNCERTAIN_ROWS), mixed_stride), row, start, end)

    return finish
