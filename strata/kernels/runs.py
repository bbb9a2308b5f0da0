"""Attention's inner loops: one run of attended positions, added to a strand's running softmax.

`Cache` is (keys, values, the slot's pages, the number of K/V heads, this one). `Blocks` is (the row's chosen blocks,
their size). A cell is one position of one K/V head, counted through all the pages.
"""

import math
from typing import Any

from numba_dpex import device_func

from strata.kernels.elementary import ROUNDER, exp2, power_of_two
from strata.kernels.lanes import (
    Floats,
    Int,
    Reals,
    Registers,
    Shared,
    Words,
    as_words,
    float_registers,
    fma,
    gather_interleaved,
    int_registers,
    interleaved_index,
    lane,
    load,
    load_interleaved,
    load_packed,
    max_across,
    maximum,
    minimum,
    row_at,
    span,
    spread,
    store,
    team_barrier,
    where,
)
from strata.kernels.sizes import LANES, PAGE, RUN

Cache = tuple[Any, Any, Words, Int, Int]
Blocks = tuple[Words, Int]

_RUN_TILES = RUN // LANES


@device_func
def rescales(peak: Floats, other: Floats) -> tuple[Floats, Floats, Floats]:
    """The common peak of two partial results, and what each must be multiplied by."""
    common = maximum(peak, other)
    return common, power_of_two(peak - common), power_of_two(other - common)


@device_func
def _cell(cache: Cache, position: Any) -> Any:
    _, _, pages, num_kv_heads, kv_head = cache
    return (pages[position // PAGE] * num_kv_heads + kv_head) * PAGE + position % PAGE


def _dense_cells(head_size: int) -> tuple[Any, Any, Any]:
    """A run is consecutive cells of one page."""

    @device_func
    def locate(cache: Cache, blocks: Blocks, start: Int, live: Int, offsets: Registers, cells: Shared) -> Any:
        return row_at(cache[0], _cell(cache, start), head_size), row_at(cache[1], _cell(cache, start), head_size), live

    @device_func
    def keys_at(run: Any, tile: Int, i: Int, k: Int) -> Floats:
        return load_interleaved(run[0] + (i + tile * head_size) * LANES, k)

    @device_func
    def values_at(run: Any, t: Int, k: Int) -> Any:
        return run[1] + minimum(t + k, run[2] - 1) * head_size

    return locate, keys_at, values_at


def _sparse_cells(head_size: int) -> tuple[Any, Any, Any]:
    """Each lane finds its own cell, and tells the team."""

    @device_func
    def locate(cache: Cache, blocks: Blocks, start: Int, live: Int, offsets: Registers, cells: Shared) -> Any:
        chosen, block_size = blocks
        for tile in range(_RUN_TILES):
            index = start + minimum(lane() + tile * LANES, live - 1)
            cell = _cell(cache, chosen[index // block_size] * block_size + index % block_size)
            offsets[tile] = (cell & -LANES) * head_size + interleaved_index(cache[0], cell % LANES, 0)
            store(cells, tile * LANES, cell)
        return cache[0], cache[1], offsets, cells

    @device_func
    def keys_at(run: Any, tile: Int, i: Int, k: Int) -> Floats:
        return gather_interleaved(run[0] + i * LANES, run[2][tile], k)

    @device_func
    def values_at(run: Any, t: Int, k: Int) -> Any:
        return row_at(run[1], load_packed(run[3] + t, k), head_size)

    return locate, keys_at, values_at


def run_adder(head_size: int, heads: int, vectors_at_once: int, sparse: bool) -> Any:
    """A device function that adds the `live` attended positions from `start` to a strand, for `heads` queries.

    A strand is the registers (peaks, weights, sums). `odds` is the team's own (heads + 1) * RUN of shared memory.
    """
    vectors, num_scores, num_parts = head_size // LANES, heads * _RUN_TILES, heads * vectors_at_once
    key_step, value_step = LANES if sparse else math.gcd(head_size, 32), 4
    # A position past the end has weight 0, but its cell may hold anything: `values_at` gives the last live one's.
    locate, keys_at, values_at = (_sparse_cells if sparse else _dense_cells)(head_size)

    @device_func
    def score(scores: Registers, queries: Reals, run: Any) -> None:
        for n in range(num_scores):
            scores[n] = 0.0
        for i in span(0, head_size, key_step):
            for k in range(key_step):
                for tile in range(_RUN_TILES):
                    key = keys_at(run, tile, i, k)
                    for head in range(heads):
                        n = head * _RUN_TILES + tile
                        scores[n] = fma(key, load_packed(queries + i, head * head_size + k), scores[n])

    @device_func
    def add_values(sums: Registers, odds: Shared, run: Any, live: Int) -> None:
        parts = float_registers(num_parts)
        for first in range(0, vectors, vectors_at_once):
            for n in range(num_parts):
                parts[n] = sums[n // vectors_at_once * vectors + first + n % vectors_at_once]
            for t in span(0, live, value_step):
                for k in range(value_step):
                    cell = values_at(run, t, k)
                    for n in range(num_parts):
                        value = load(cell, (first + n % vectors_at_once) * LANES)
                        parts[n] = fma(value, load_packed(odds + t, n // vectors_at_once * RUN + k), parts[n])
            for n in range(num_parts):
                sums[n // vectors_at_once * vectors + first + n % vectors_at_once] = parts[n]

    @device_func
    def add_run(strand: Any, odds: Shared, queries: Reals, cache: Cache, blocks: Blocks, start: Int, live: Int) -> None:
        (peaks, weights, sums), scores = strand, float_registers(num_scores)
        team_barrier()
        run = locate(cache, blocks, start, live, int_registers(_RUN_TILES), as_words(odds + heads * RUN))
        score(scores, queries, run)
        for head in range(heads):
            best = spread(-math.inf)
            for tile in range(_RUN_TILES):
                n = head * _RUN_TILES + tile
                scores[n] = where(lane() + tile * LANES < live, scores[n], -math.inf)
                best = maximum(scores[n], best)
            peaks[head], keep, _ = rescales(peaks[head], spread((max_across(best) + ROUNDER) - ROUNDER))
            weights[head] *= keep
            for tile in range(_RUN_TILES):
                weight = exp2(scores[head * _RUN_TILES + tile] - peaks[head])
                weights[head] += weight
                store(odds, head * RUN + tile * LANES, weight)
            for i in range(vectors):
                sums[head * vectors + i] *= keep
        team_barrier()
        add_values(sums, odds, run, live)

    return add_run
