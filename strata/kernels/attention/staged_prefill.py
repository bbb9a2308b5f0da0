"""`general.attend` for prefill on a GPU with registers to spare, where a row has one split. The bits are the same.

A group takes a few heads of one row, and as many runs at a time as it has teams. First each team scores a whole run,
a lane to two positions. Then it sums 64 of a head's values over all those runs, a lane to four.
Each loop fetches a turn ahead, and all are short enough to stay in a core's instruction cache together.
"""

import math
from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.attention.general import attended, choice_of, make_cell_list
from strata.kernels.attention.kv_cache import Pool, Run, make_value_loads
from strata.kernels.attention.online_softmax import join, masked, run_softmax
from strata.kernels.attention.scores import make_key_loads, own_tile
from strata.kernels.attention.sizes import CELL_BYTES, RECORD_HEAD, RECORD_MAX, RECORD_SUM, RUN, SCALED_VALUES, Tile
from strata.kernels.lanes import (
    Bytes,
    Floats,
    Int,
    Ints,
    Maybe,
    Reals,
    Registers,
    Shared,
    Words,
    as_words,
    float_of_bits,
    float_of_half,
    float_registers,
    fma,
    group,
    group_barrier,
    held_bytes,
    hold,
    int_registers,
    lane,
    load,
    load_packed,
    maximum,
    minimum,
    own,
    pin_loads,
    row_at,
    shared,
    signed_byte,
    span,
    spread,
    store,
    team,
    to_float,
    uniform,
    where,
)
from strata.kernels.sizes import LANES, ROW_COUNT, ROW_POSITION, ROW_SLOT, ROW_WORDS

_OWN_VALUES = 4
# The positions, and the heads, in one turn of a loop.
_STEP, _SOFTMAX_HEADS = 4, 6


def _make_scores(tile: Tile, heads: int) -> Any:
    """A device function that leaves a run's `odds`, and its peaks and sums of weights in `totals`."""
    (key, scale), size, tile_bytes = make_key_loads(tile, is_held=True), tile.head_size, tile.num_bytes
    keys_start, lane_bytes, value_row = tile.keys_start, LANES * CELL_BYTES[tile.kv_type], tile.num_scales - 1
    num_sums, vector_bytes, heads_at_once = 2 * heads, LANES * lane_bytes, math.gcd(heads, _SOFTMAX_HEADS)

    @device_func
    def fetch(held: Bytes, first: Bytes, second: Bytes, vector: Int) -> None:
        hold(held, first + (keys_start + vector * vector_bytes), lane_bytes)
        hold(held + vector_bytes, second + (keys_start + vector * vector_bytes), lane_bytes)

    @device_func
    def score(odds: Shared, totals: Shared, queries: Shared, run: Run) -> None:
        (pool, listed, _, _), held = run, held_bytes()
        first, second = own_tile(pool, listed, tile_bytes, 16), own_tile(pool, listed + LANES, tile_bytes, 16)
        first_scales = own_tile(pool, listed, tile_bytes, 4)
        second_scales = own_tile(pool, listed + LANES, tile_bytes, 4)
        scores, keys, scales = float_registers(num_sums), float_registers(RUN), float_registers(2)
        fetch(held, first, second, uniform(0))
        pin_loads()
        for n in range(num_sums):
            scores[n] = -0.0
        for vector in span(size // LANES):
            for n in range(RUN):
                keys[n] = key(held, n // LANES, n % LANES)
            fetch(held, first, second, minimum(vector + 1, size // LANES - 1))
            row = vector * LANES // SCALED_VALUES
            scales[0], scales[1] = scale(first_scales, row), scale(second_scales, row)
            for head in range(heads):
                low = high = spread(0.0)
                for k in range(LANES):
                    query = load_packed(queries + vector * LANES, head * size + k)
                    low, high = fma(keys[k], query, low), fma(keys[LANES + k], query, high)
                scores[2 * head] += low * scales[0]
                scores[2 * head + 1] += high * scales[1]
        scales[0], scales[1] = scale(first_scales, value_row), scale(second_scales, value_row)
        for n in range(num_sums):
            store(odds, n * LANES, masked(scores[n], lane() + n % 2 * LANES, run))
        for head in span(0, heads, heads_at_once):
            for n in range(2 * heads_at_once):
                scores[n] = load(odds + head * RUN, n * LANES)
            for n in range(heads_at_once):
                run_softmax(odds, totals, scores[2 * n], scores[2 * n + 1], scales, head + n)

    return score


def _make_value_sum(tile: Tile, heads: int, stretch: int) -> tuple[Any, Any, Any, int]:
    """`add` merges a run into `sums`, which are (the lane's values, heads). `index_of` places those in a head.

    `fetch` fills `words`, of which the number is given too, for a step. `add` begins with them, and leaves the next.
    """
    values_of, per_word = make_value_loads(tile)[0], 4 // CELL_BYTES[tile.kv_type]
    num_words, cell_words, num_sums = _OWN_VALUES // per_word, tile.head_size // per_word, _OWN_VALUES * heads
    num_fetched, num_values = _STEP * num_words, _STEP * _OWN_VALUES

    @device_func
    def index_of(n: Int) -> Ints:
        return ((team() * num_words + n // per_word) * LANES + lane()) * per_word + n % per_word

    @device_func
    def value_in(word: Ints, n: Int) -> Floats:
        if per_word == 4:
            return to_float(signed_byte(word, n))
        return float_of_half(word >> 16 * n) if per_word == 2 else float_of_bits(word)

    @device_func
    def fetch(words: Registers, pool: Pool, listed: Shared) -> None:
        for begin in range(0, _STEP, stretch):
            mine = as_words(values_of(pool, listed[begin])) + team() * num_words * LANES
            for n in range(stretch * num_words):
                words[begin * num_words + n] = load(mine, n // num_words * cell_words + n % num_words * LANES)

    @device_func
    def add(sums: Registers, words: Registers, odds: Shared, factors: Shared, run: Run) -> None:
        (pool, listed, start, end), parts, values = run, float_registers(num_sums), float_registers(num_values)
        for n in range(num_sums):
            parts[n] = 0.0
        for first in span(0, RUN, _STEP):
            if start > first or end < first + _STEP:
                for n in range(num_fetched):
                    t = first + n // num_words
                    words[n] = where((t >= start) & (t < end), words[n], 0)
            for n in range(num_values):
                values[n] = value_in(words[n // per_word], n % per_word)
            fetch(words, pool, listed + first + _STEP)
            for head in range(heads):
                for t in range(_STEP):
                    for n in range(_OWN_VALUES):
                        i, weight = n * heads + head, load_packed(odds + first, head * RUN + t)
                        parts[i] = fma(values[t * _OWN_VALUES + n], weight, parts[i])
        for i in range(num_sums):
            sums[i] = fma(parts[i], load_packed(factors, LANES + i % heads), sums[i] * load_packed(factors, i % heads))

    return fetch, add, index_of, num_fetched


def attend(kv_type: str, head_size: int, block_size: int, heads: int, max_teams: int) -> Any:
    """Write one record for each head of each row."""
    tile, stretch = Tile(kv_type, head_size), math.gcd(block_size, _STEP)
    list_cells, score = make_cell_list(block_size, stretch), _make_scores(tile, heads)
    fetch, add, index_of, num_fetched = _make_value_sum(tile, heads, stretch)
    num_sums, num_queries, record_size = _OWN_VALUES * heads, heads * head_size, RECORD_HEAD + head_size
    # For each team: its run's odds and totals, and its own factors. A gap moves its neighbour to other banks.
    totals_start = heads * RUN
    factors_start, team_floats = totals_start + RUN, totals_start + 2 * RUN + LANES
    # The runs' cells are one list. Cell 0 follows it, for the step that is fetched past its end.
    room, num_cells = max_teams * team_floats, max_teams * RUN + LANES
    assert head_size == max_teams * _OWN_VALUES * LANES

    @kernel
    def attend(
        rows: Words,
        qkv: Reals,
        stride: Int,
        num_heads: Int,
        num_kv_heads: Int,
        page_table: Words,
        pages_per_slot: Int,
        on_device: Bytes,
        in_host: Maybe[Bytes],
        num_on_device: Int,
        chosen: Maybe[Words],
        max_rows: Int,
        records: Reals,
        budget: Int,
        sliding_window: Int,
    ) -> None:
        # Later rows attend to more, so they go first.
        row, first_head = max_rows - 1 - group() % max_rows, group() // max_rows * heads
        if row >= rows[ROW_COUNT]:
            return
        position, pages = (
            rows[row * ROW_WORDS + ROW_POSITION],
            page_table + rows[row * ROW_WORDS + ROW_SLOT] * pages_per_slot,
        )
        start, end = attended(position, uniform(block_size), budget, sliding_window)
        paging = pages, num_kv_heads, first_head // (num_heads // num_kv_heads)
        choice, pool = (
            choice_of(chosen, row, position, uniform(block_size), budget, sliding_window),
            (on_device, in_host, num_on_device),
        )
        queries, runs, sums, partial = shared(num_queries), shared(room), float_registers(num_sums), float_registers(2)
        mine, cells, words = runs + team() * team_floats, as_words(shared(num_cells)), int_registers(num_fetched)
        store(cells, max_teams * RUN, spread(0))
        for n in range(num_sums):
            i = (n * max_teams + team()) * LANES
            store(queries, i, load(row_at(qkv, row, stride) + first_head * head_size, i))
            sums[n] = 0.0
        partial[0], partial[1] = -math.inf, 0.0

        for batch in span(start & -RUN, end, max_teams * RUN):
            first, listed = batch + team() * RUN, cells + team() * RUN
            group_barrier()
            list_cells(listed, paging, choice, first, end)
            if first < end:
                score(
                    mine,
                    mine + totals_start,
                    queries,
                    (pool, listed, maximum(start - first, 0), minimum(end - first, RUN)),
                )
            group_barrier()
            fetch(words, pool, cells)
            for first in span(batch, minimum(batch + max_teams * RUN, end), RUN):
                scored, is_head = runs + (first - batch) // RUN * team_floats, lane() < heads
                peaks, weights = load(scored, totals_start), load(scored, totals_start + LANES)
                join(partial, where(is_head, peaks, 0.0), where(is_head, weights, 0.0), mine + factors_start)
                run = pool, cells + (first - batch), maximum(start - first, 0), minimum(end - first, RUN)
                add(sums, words, scored, mine + factors_start, run)

        out = row_at(records, row * num_heads + first_head, record_size)
        for n in range(num_sums):
            (out + (n % heads * record_size + RECORD_HEAD))[index_of(n // heads)] = sums[n]
        if (team() == 0) & (own(lane()) < heads):
            out[lane() * record_size + RECORD_MAX], out[lane() * record_size + RECORD_SUM] = partial[0], partial[1]

    return attend
