"""Attention's inner loops: a group takes one run of attended positions for a few query heads that share a K/V head.

Each team owns some vectors, which are 16 values of a head. It multiplies its vectors of the keys, a lane to a position;
the group adds up those products and weighs the positions; and it sums its vectors of the values, a lane to a value.

Softmax is taken in base 2 against a whole-numbered peak, which makes every rescaling an exact power of two. A partial
result is a peak and a sum of weights, each with a lane for every head, and the weighted sums of the team's vectors.
"""

import math
from dataclasses import dataclass
from typing import Any

from numba_dpex import device_func

from strata.kernels.cell_sizes import RUN, SCALED_VALUES, Tile
from strata.kernels.cells import Pool, key_readers, value_readers
from strata.kernels.elementary import ROUNDER, exp2, power_of_two
from strata.kernels.lanes import (
    IS_GPU,
    Floats,
    Int,
    Registers,
    Shared,
    float_registers,
    fma,
    group_barrier,
    lane,
    load,
    load_packed,
    max_across,
    maximum,
    minimum,
    pin_loads,
    span,
    spread,
    store,
    sum_across,
    team,
    team_barrier,
    where,
)
from strata.kernels.sizes import LANES

# The pool, the team's list of the run's cells, and the range of them that is attended to. The rest may hold anything.
Run = tuple[Pool, Shared, Int, Int]
# A GPU's sums must be registers, and a CPU's would make too much code.
over_vectors = range if IS_GPU else span


@dataclass(frozen=True)
class Tiling:
    """A group has `teams` teams, each summing `vectors_at_once` vectors for all `heads`.

    Cells are consecutive for `stretch` at least. With `early`, a team has the registers to ask for its values and its
    keys together.
    """

    tile: Tile
    stretch: int
    heads: int
    teams: int
    vectors_at_once: int
    early: bool

    @property
    def vectors(self) -> int:
        return self.tile.head_size // LANES

    @property
    def own_vectors(self) -> int:
        """The n-th is vector `team() + n * teams`. One past the last is the last, which two teams then do alike."""
        return -(-self.vectors // self.teams)

    @property
    def pitch(self) -> int:
        """Floats between two vectors' products. An odd number of heads puts neighbouring teams in different banks."""
        return (self.heads | 1) * LANES

    @property
    def shared_floats(self) -> int:
        """What `run_adder` needs: the products, the weights of positions, then the peaks and their sums of weights."""
        return 2 * self.vectors * self.pitch + self.heads * RUN + 2 * LANES


@device_func
def rescales(peak: Floats, other: Floats) -> tuple[Floats, Floats, Floats]:
    """The common peak of two partial results, and what each must be multiplied by."""
    common = maximum(peak, other)
    return common, power_of_two(peak - common), power_of_two(other - common)


@device_func
def join(totals: Registers, peaks: Floats, weights: Floats, factors: Shared) -> None:
    """Merge into `totals`, which are (peaks, weights). The team's `factors` get what old and new sums need."""
    totals[0], keep, take = rescales(totals[0], peaks)
    totals[1] = fma(weights, take, totals[1] * keep)
    team_barrier()
    store(factors, 0, keep)
    store(factors, LANES, take)
    team_barrier()


def _key_multiplier(tiling: Tiling) -> Any:
    heads, size, pitch, second_start = tiling.heads, tiling.tile.head_size, tiling.pitch, tiling.vectors * tiling.pitch
    (keys_of, key, scales_of), is_coded = key_readers(tiling.tile, tiling.stretch), tiling.tile.num_scales > 0
    together = 4 if IS_GPU else 1

    @device_func
    def multiply_keys(products: Shared, queries: Shared, run: Run, vector: Int) -> None:
        pool, listed, _, _ = run
        first_keys = keys_of(pool, listed, vector, float_registers(LANES))
        second_keys = keys_of(pool, listed + LANES, vector, float_registers(LANES))
        first_scale = second_scale = spread(1.0)
        if is_coded:
            row = vector * LANES // SCALED_VALUES
            first_scale, second_scale = scales_of(pool, listed, row), scales_of(pool, listed + LANES, row)
        pin_loads()
        first, second = float_registers(heads), float_registers(heads)
        for head in range(heads):
            first[head] = second[head] = 0.0
        for i in range(0, LANES, together):
            for head in range(heads):
                for k in range(i, i + together):
                    query = load_packed(queries + vector * LANES, head * size + k)
                    first[head] = fma(key(first_keys, k), query, first[head])
                    second[head] = fma(key(second_keys, k), query, second[head])
        for head in range(heads):
            store(products + vector * pitch, head * LANES, first[head] * first_scale)
            store(products + vector * pitch, second_start + head * LANES, second[head] * second_scale)

    return multiply_keys


def _weigher(tiling: Tiling) -> Any:
    vectors, pitch = tiling.vectors, tiling.pitch

    @device_func
    def scores(products: Shared, index: Any, run: Run) -> Floats:
        total = load(products, 0)
        for vector in range(1, vectors):
            total += load(products, vector * pitch)
        return where(where(index < run[2], run[3], index) < run[3], total, -math.inf)

    @device_func
    def weigh(odds: Shared, totals: Shared, products: Shared, run: Run, scales: Any, head: Int) -> None:
        first = scores(products + head * LANES, lane(), run)
        second = scores(products + head * LANES + vectors * pitch, lane() + LANES, run)
        peak = (max_across(maximum(first, second)) + ROUNDER) - ROUNDER
        first, second = exp2(first - peak), exp2(second - peak)
        totals[head], totals[LANES + head] = peak, sum_across(first + second)
        store(odds, head * RUN, where(first == 0.0, 0.0, first * scales[0]))
        store(odds, head * RUN + LANES, where(second == 0.0, 0.0, second * scales[1]))

    return weigh


def _value_summers(tiling: Tiling) -> tuple[Any, Any]:
    """`fetch` may put a vector's values in RUN registers. `add` sums them, or reads them itself."""
    heads, size, stretch, at_once = tiling.heads, tiling.tile.head_size, tiling.stretch, tiling.vectors_at_once
    values_of, value = value_readers(tiling.tile)

    @device_func
    def fetch_all(fetched: Registers, run: Run, vector: Int) -> None:
        for first in range(0, RUN, stretch):
            values = values_of(run[0], run[1][first])
            for k in range(stretch):
                fetched[first + k] = value(values, vector * LANES + k * size)

    @device_func
    def add_fetched(parts: Registers, odds: Shared, fetched: Registers, run: Run, vector: Int) -> None:
        _, _, start, end = run
        if end - start < RUN:
            for t in range(RUN):
                fetched[t] = where((t >= start) & (t < end), fetched[t], 0.0)
        for first in range(0, RUN, 4):
            for head in range(heads):
                for t in range(first, first + 4):
                    parts[head] = fma(fetched[t], load_packed(odds, head * RUN + t), parts[head])

    @device_func
    def fetch_none(fetched: Registers, run: Run, vector: Int) -> None:
        pass

    @device_func
    def read_and_add(parts: Registers, odds: Shared, fetched: Registers, run: Run, vector: Int) -> None:
        pool, listed, start, end = run
        for first in span(start & -stretch, end, stretch):
            values = values_of(pool, listed[first])
            for t in span(maximum(first, start), minimum(first + stretch, end)):
                for n in range(at_once):
                    x = value(values, (t - first) * size + (vector + n) * LANES)
                    for head in range(heads):
                        parts[n * heads + head] = fma(x, (odds + t)[head * RUN], parts[n * heads + head])

    return (fetch_all, add_fetched) if IS_GPU else (fetch_none, read_and_add)


def run_adder(tiling: Tiling) -> Any:
    """A device function that merges a run into a partial result. Every team of the group must call it.

    `queries` is (heads, head size), `room` the group's `shared_floats`, and `factors` two vectors of the team's own.
    """
    heads, teams, at_once, early = tiling.heads, tiling.teams, tiling.vectors_at_once, tiling.early
    own_vectors, last, num_parts = tiling.own_vectors, tiling.vectors - 1, tiling.heads * tiling.vectors_at_once
    multiply_keys, weigh, (fetch, add) = _key_multiplier(tiling), _weigher(tiling), _value_summers(tiling)
    scales_of, value_row = key_readers(tiling.tile, tiling.stretch)[2], tiling.tile.num_scales - 1
    odds_start, is_coded = 2 * tiling.vectors * tiling.pitch, tiling.tile.num_scales > 0

    @device_func
    def add_run(partial: Registers, sums: Registers, queries: Shared, room: Shared, factors: Shared, run: Run) -> None:
        odds, totals, fetched = room + odds_start, room + odds_start + heads * RUN, float_registers(RUN)
        scales = spread(1.0), spread(1.0)
        if is_coded:
            scales = scales_of(run[0], run[1], value_row), scales_of(run[0], run[1] + LANES, value_row)
        if early:
            fetch(fetched, run, team())
        for n in over_vectors(own_vectors):
            multiply_keys(room, queries, run, minimum(team() + n * teams, last))
        group_barrier()
        for head in span(team(), heads, teams):
            weigh(odds, totals, room, run, scales, head)
        group_barrier()
        is_head, parts = lane() < heads, float_registers(num_parts)
        join(partial, where(is_head, load(totals, 0), 0.0), where(is_head, load(totals, LANES), 0.0), factors)
        for n in over_vectors(0, own_vectors, at_once):
            vector = minimum(team() + n * teams, last)
            if not early:
                fetch(fetched, run, vector)
            for i in range(num_parts):
                parts[i] = 0.0
            add(parts, odds, fetched, run, vector)
            for i in range(num_parts):
                keep, take = load_packed(factors, i % heads), load_packed(factors, LANES + i % heads)
                sums[n * heads + i] = fma(parts[i], take, sums[n * heads + i] * keep)

    return add_run
