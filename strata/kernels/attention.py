"""Causal attention over paged K/V, in three launches: `place`, `attend` and `merge`.

Heads are padded with zeros to `head_size`, a multiple of 16. A page holds PAGE positions of each K/V head: values
position by position, and keys in tiles of 16 positions, interleaved, so that a lane scores one position.

Softmax is taken in base 2 against a whole-numbered peak, which makes every rescaling an exact power of two. A partial
result is a record: the peak, the sum of weights, and from RECORD_HEAD on the weighted sum of values.
"""

import math
from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.activations import block_writer, sum_of_squares
from strata.kernels.elementary import rotated, sigmoid
from strata.kernels.lanes import (
    Bytes,
    Float,
    Floats,
    Int,
    Reals,
    Words,
    as_halves,
    as_reals,
    float_registers,
    fma,
    interleaved_index,
    lane,
    load,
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
    unit,
    where,
)
from strata.kernels.runs import rescales, run_adder
from strata.kernels.sizes import (
    BLOCK,
    LANES,
    MAX_TEAMS,
    PAGE,
    RECORD_HEAD,
    ROW_COUNT,
    ROW_POSITION,
    ROW_SLOT,
    ROW_WORDS,
    RUN,
    STRANDS,
)

_KV_VIEWS = {"f32": as_reals, "fp16": as_halves}
_PEAK, _WEIGHT = 0, 1


def place(kv_type: str, normed: bool) -> Any:
    """Rotate queries (in place, times `query_scale`) and keys, and write keys and values to their pages.

    A row of `qkv` begins [queries ; keys ; values]. If `normed`, queries and keys first pass through an RMS norm, whose
    `gains` are (2, head_size). One team takes one head of one row.
    """
    as_cells = _KV_VIEWS[kv_type]

    @kernel
    def place(
        rows: Words,
        qkv: Reals,
        turns: Words,
        fractions: Reals,
        page_table: Words,
        keys: Bytes,
        values: Bytes,
        pages_per_slot: Int,
        num_heads: Int,
        num_kv_heads: Int,
        qkv_stride: Int,
        head_size: Int,
        query_scale: Float,
        gains: Reals,
        true_size: Int,
        epsilon: Float,
    ) -> None:
        row, head = unit() // (num_heads + num_kv_heads), unit() % (num_heads + num_kv_heads)
        if row >= rows[ROW_COUNT]:
            return
        slot, position = rows[row * ROW_WORDS + ROW_SLOT], rows[row * ROW_WORDS + ROW_POSITION]
        x = row_at(qkv, row, qkv_stride) + head * head_size
        page_head = page_table[slot * pages_per_slot + position // PAGE] * num_kv_heads + (head - num_heads)
        scale = 1.0 / sqrt(sum_of_squares(x, head_size) / to_float(true_size) + epsilon)
        gain = gains + where(head < num_heads, 0, head_size)
        for i in span(0, head_size, LANES):
            value = load(x, i) * scale * load(gain, i) if normed else load(x, i)
            turned = rotated(value, turns + i, fractions + i, position)
            if head < num_heads:
                store(x, i, turned * query_scale)
            else:
                tile = row_at(as_cells(keys), page_head, PAGE * head_size) + (position % PAGE & -LANES) * head_size
                tile[interleaved_index(tile, position % LANES, i + lane())] = turned
                cells = row_at(as_cells(values), page_head, PAGE * head_size)
                store(cells, position % PAGE * head_size + i, load(x, num_kv_heads * head_size + i))

    return place


@device_func
def _num_attended(position: Int, block_size: Int, budget: Int) -> Int:
    """Up to `budget` whole blocks of positions, and the unfinished one. Dense attention has no limit on the first."""
    return minimum((position + 1) // block_size, budget) * block_size + (position + 1) % block_size


def attend(kv_type: str, head_size: int, heads: int, vectors_at_once: int, sparse: bool) -> Any:
    """Write `num_records` records for each head of each row: one for each strand, or one with all strands merged.

    One team takes one record of `heads` query heads that share a K/V head. If `sparse`, a row attends to the blocks
    that its row of `chosen` lists.
    """
    as_cells, add_run = _KV_VIEWS[kv_type], run_adder(head_size, heads, vectors_at_once, sparse)
    vectors, record_size = head_size // LANES, RECORD_HEAD + head_size
    num_sums, room = heads * vectors, MAX_TEAMS * (heads + 1) * RUN

    @kernel
    def attend(
        rows: Words,
        qkv: Reals,
        page_table: Words,
        keys: Bytes,
        values: Bytes,
        records: Reals,
        pages_per_slot: Int,
        num_heads: Int,
        num_kv_heads: Int,
        qkv_stride: Int,
        width: Int,
        num_records: Int,
        chosen: Words,
        block_size: Int,
        budget: Int,
    ) -> None:
        first_head, row = unit() // num_records // width * heads, unit() // num_records % width
        if row >= rows[ROW_COUNT] or first_head >= num_heads:
            return
        length = _num_attended(rows[row * ROW_WORDS + ROW_POSITION], block_size, budget)
        first_strand = unit() % num_records
        end_strand = minimum(first_strand + STRANDS // num_records, (length + RUN - 1) // RUN)
        if first_strand >= end_strand:
            return
        queries = row_at(qkv, row, qkv_stride) + first_head * head_size
        out = row_at(records, (row * num_records + first_strand) * num_heads + first_head, record_size)
        pages = page_table + rows[row * ROW_WORDS + ROW_SLOT] * pages_per_slot
        cache = as_cells(keys), as_cells(values), pages, num_kv_heads, first_head // (num_heads // num_kv_heads)
        blocks = chosen + row * (budget + 2), block_size
        odds = shared(room) + team() * ((heads + 1) * RUN)
        peaks, weights, sums = float_registers(heads), float_registers(heads), float_registers(num_sums)
        merged_peaks, merged_weights = float_registers(heads), float_registers(heads)
        for head in range(heads):
            merged_peaks[head], merged_weights[head] = -math.inf, 0.0
            for i in range(vectors):
                store(out, head * record_size + RECORD_HEAD + i * LANES, 0.0)

        for strand in span(first_strand, end_strand):
            for head in range(heads):
                peaks[head], weights[head] = -math.inf, 0.0
            for i in range(num_sums):
                sums[i] = 0.0
            for start in span(strand * RUN, length, STRANDS * RUN):
                add_run((peaks, weights, sums), odds, queries, cache, blocks, start, minimum(length - start, RUN))
            for head in range(heads):
                merged_peaks[head], keep, take = rescales(merged_peaks[head], peaks[head])
                merged_weights[head] = fma(sum_across(weights[head]), take, merged_weights[head] * keep)
                for i in range(vectors):
                    at = head * record_size + RECORD_HEAD + i * LANES
                    store(out, at, fma(sums[head * vectors + i], take, load(out, at) * keep))

        for head in range(heads):
            store(out, head * record_size, where(lane() == _PEAK, merged_peaks[head], merged_weights[head]))

    return attend


def merge(encoding: str, whole_vectors: bool, gated: bool) -> Any:
    """Merge each head's records in order, divide by the weight, and write the heads unpadded as a matrix's input.

    One team takes `step` blocks of a row. Unless heads are `whole_vectors` long, each lane finds its own head. If
    `gated`, each value is multiplied by the sigmoid of its gate; `gates` has rows of `gate_stride`, with no padding.
    """
    put_block = block_writer(encoding)

    @device_func
    def own_index(first: Int) -> Any:
        return first + lane()

    @device_func
    def team_index(first: Int) -> Any:
        return first

    @device_func
    def own_value(records: Reals, index: Any) -> Floats:
        return records[index]

    indexes, read = (team_index, load) if whole_vectors else (own_index, own_value)

    @device_func
    def attended(records: Reals, count: Int, first: Int, num_heads: Int, true_size: Int, record_size: Int) -> Floats:
        index = indexes(first)
        record = minimum(index // true_size, num_heads - 1) * record_size
        peak, weight, total = spread(-math.inf), spread(0.0), spread(0.0)
        for strand in span(count):
            part = records + strand * num_heads * record_size
            peak, keep, take = rescales(peak, spread(part[record + _PEAK]))
            weight = fma(part[record + _WEIGHT], take, weight * keep)
            total = fma(read(part, record + RECORD_HEAD + index % true_size), take, total * keep)
        return where(index < num_heads * true_size, total / weight, 0.0)

    @kernel
    def merge(
        rows: Words,
        records: Reals,
        gates: Reals,
        out: Reals,
        gate_stride: Int,
        num_records: Int,
        num_heads: Int,
        true_size: Int,
        block_size: Int,
        budget: Int,
        step: Int,
        panel: Int,
    ) -> None:
        num_blocks = (num_heads * true_size + BLOCK - 1) // BLOCK
        steps = (num_blocks + step - 1) // step
        row, start = unit() // steps, unit() % steps * step
        if row >= rows[ROW_COUNT]:
            return
        record_size = RECORD_HEAD + (true_size + LANES - 1 & -LANES)
        mine = row_at(records, row * num_records * num_heads, record_size)
        length = _num_attended(rows[row * ROW_WORDS + ROW_POSITION], block_size, budget)
        count = minimum((length + RUN - 1) // RUN, num_records)
        for block in span(start, minimum(start + step, num_blocks)):
            first = attended(mine, count, block * BLOCK, num_heads, true_size, record_size)
            second = attended(mine, count, block * BLOCK + LANES, num_heads, true_size, record_size)
            if gated:
                first *= sigmoid(load(row_at(gates, row, gate_stride), block * BLOCK))
                second *= sigmoid(load(row_at(gates, row, gate_stride), block * BLOCK + LANES))
            put_block(out, row, block, num_blocks, panel, first, second)

    return merge
