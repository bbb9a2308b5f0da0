"""Attention's scores, Q times K, for a run and a few queries: each vector of 16 values apart, a lane to a position."""

from typing import Any

from numba_dpex import device_func

from strata.kernels.attention.kv_cache import FLOAT_VIEWS, Pool, Run, tile_at
from strata.kernels.attention.sizes import CELL_BYTES, SCALED_VALUES, Tile, Tiling
from strata.kernels.lanes import (
    IS_GPU,
    Bytes,
    Floats,
    Int,
    Registers,
    Shared,
    as_reals,
    as_words,
    float_registers,
    fma,
    lane,
    load,
    load_interleaved,
    load_packed,
    minimum,
    own,
    pin_loads,
    prefetch,
    signed_byte,
    span,
    spread,
    store,
    sweep,
    team,
    to_float,
)
from strata.kernels.lanes.stack import move, spare_bytes
from strata.kernels.sizes import LANES

_LINE_BYTES = 64


def make_scores(tiling: Tiling) -> Any:
    """A device function of (products, two registers, queries, run) that does the team's vectors.

    `products` is (the run's two halves, vectors, `tiling.pitch`). The registers get each half's scales of the values.
    """
    return (_by_lanes if IS_GPU else _by_tiles)(tiling)


def make_key_loads(tile: Tile, is_held: bool = False) -> tuple[Any, Any]:
    """`key(start, vector, k)` is value k of a vector of a tile's keys, unscaled. A float's `scale` is 1.

    Keys that are held in registers lie at the very `start`.
    """
    keys_start = 0 if is_held else tile.keys_start
    scales_start = tile.scales_start
    vector_bytes = LANES * LANES * CELL_BYTES[tile.kv_type]
    as_cells: Any = FLOAT_VIEWS.get(tile.kv_type)

    @device_func
    def float_key(start: Bytes, vector: Int, k: Int) -> Floats:
        return load_interleaved(as_cells(start + keys_start + vector * vector_bytes), k)

    @device_func
    def no_scale(start: Bytes, row: Int) -> Floats:
        return spread(1.0)

    @device_func
    def coded_key(start: Bytes, vector: Int, k: Int) -> Floats:
        word = load_interleaved(as_words(start + keys_start + vector * vector_bytes), k // 4)
        return to_float(signed_byte(word, k % 4))

    @device_func
    def scale(start: Bytes, row: Int) -> Floats:
        scales = as_reals(start + scales_start) + row * LANES
        # On a GPU `start` is each lane's own, which `load` does not allow.
        return scales[lane()] if IS_GPU else load(scales, 0)

    return (float_key, no_scale) if as_cells else (coded_key, scale)


@device_func
def own_tile(pool: Pool, listed: Shared, tile_bytes: Int, lane_bytes: Int) -> Bytes:
    """On a GPU: moved so that this lane finds its cell in its own place, where lanes lie `lane_bytes` apart."""
    cell = listed[own(lane())]
    return tile_at(pool, cell, tile_bytes) + (cell % LANES - own(lane())) * lane_bytes


def _by_lanes(tiling: Tiling) -> Any:
    """On a GPU each lane finds its own cell, and with registers to spare, one load of a query serves both halves."""
    heads, size, pitch, half_size = tiling.heads, tiling.tile.head_size, tiling.pitch, tiling.vectors * tiling.pitch
    (key, scale), tile_bytes, value_row = make_key_loads(tiling.tile), tiling.tile.num_bytes, tiling.tile.num_scales - 1
    own_vectors, teams, last = tiling.own_vectors, tiling.teams, tiling.vectors - 1
    halves = 2 if tiling.early else 1
    num_keys, num_sums = halves * LANES, halves * heads

    @device_func
    def multiply_vector(products: Shared, queries: Shared, pool: Pool, listed: Shared, vector: Int) -> None:
        keys, scales, sums = float_registers(num_keys), float_registers(halves), float_registers(num_sums)
        for half in range(halves):
            mine = own_tile(pool, listed + half * LANES, tile_bytes, 16)
            for k in range(LANES):
                keys[half * LANES + k] = key(mine, vector, k)
            scales[half] = scale(own_tile(pool, listed + half * LANES, tile_bytes, 4), vector * LANES // SCALED_VALUES)
        pin_loads()
        for n in range(num_sums):
            sums[n] = 0.0
        for i in range(0, LANES, 4):
            for n in range(num_sums):
                for k in range(i, i + 4):
                    query = load_packed(queries + vector * LANES, n // halves * size + k)
                    sums[n] = fma(keys[n % halves * LANES + k], query, sums[n])
        for n in range(num_sums):
            store(products + vector * pitch, n % halves * half_size + n // halves * LANES, sums[n] * scales[n % halves])

    @device_func
    def multiply(products: Shared, value_scales: Registers, queries: Shared, run: Run) -> None:
        pool, listed, _, _ = run
        for half in range(2):
            value_scales[half] = scale(own_tile(pool, listed + half * LANES, tile_bytes, 4), value_row)
        for n in range(own_vectors):
            vector = minimum(team() + n * teams, last)
            for first in sweep(0, 2, halves):
                multiply_vector(products + first * half_size, queries, pool, listed + first * LANES, vector)

    return multiply


def _by_tiles(tiling: Tiling) -> Any:
    """A CPU has one pointer for all its lanes, so it first copies cells that lie apart into a tile of their own."""
    tile, heads, vectors, pitch, stretch = tiling.tile, tiling.heads, tiling.vectors, tiling.pitch, tiling.stretch
    (key, scale), size, value_row = make_key_loads(tile), tile.head_size, tile.num_scales - 1
    keys_start = tile.keys_start
    scales_start = tile.scales_start
    tile_bytes = tile.num_bytes
    word_bytes = tile.key_word_bytes
    vector_bytes = keys_start // vectors
    key_bytes, scale_bytes, row_bytes = stretch * word_bytes, stretch * 4, LANES * word_bytes

    @device_func
    def keys_together(pool: Pool, listed: Shared, spare: Bytes) -> Bytes:
        misfit = listed[0] % LANES
        for first in range(stretch, LANES, stretch):
            misfit |= listed[first] ^ (listed[0] + first)
        if stretch == LANES or misfit == 0:
            return tile_at(pool, listed[0], tile_bytes)
        for first in span(0, LANES, stretch):
            source, place = tile_at(pool, listed[first], tile_bytes), listed[first] % LANES
            for row in span(keys_start, scales_start, 4 * row_bytes):
                for n in range(4):
                    at = row + n * row_bytes
                    move(spare + first * word_bytes + at, source + place * word_bytes + at, key_bytes)
            for row in range(scales_start, tile_bytes, 4 * LANES):
                move(spare + first * 4 + row, source + place * 4 + row, scale_bytes)
        return spare

    @device_func
    def multiply(products: Shared, value_scales: Registers, queries: Shared, run: Run) -> None:
        spare, sums = spare_bytes(tile_bytes), float_registers(heads)
        for half in span(2):
            keys = keys_together(run[0], run[1] + half * LANES, spare)
            value_scales[half] = scale(keys, value_row)
            for vector in span(vectors):
                # The values are read across their rows, which a processor does not foresee.
                for line in range(0, vector_bytes, _LINE_BYTES):
                    prefetch(keys + vector * vector_bytes, line)
                for head in range(heads):
                    sums[head] = 0.0
                for k in range(LANES):
                    for head in range(heads):
                        sums[head] = fma(key(keys, vector, k), (queries + vector * LANES)[head * size + k], sums[head])
                out = products + (half * vectors + vector) * pitch
                for head in range(heads):
                    store(out, head * LANES, sums[head] * scale(keys, vector * LANES // SCALED_VALUES))

    return multiply
