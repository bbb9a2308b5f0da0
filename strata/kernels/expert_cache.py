"""A layer's expert cache: `admit` decides which experts come to the card, and `exchange` moves them.

Each expert has a place. The first `num_resident` places are on the card, and the rest in host memory. An expert's heat
is the number of its uses, which fade with every row. Being nearly chosen adds a little, which ranks the many residents
of a large cache that have had no recent use.

An absent expert that is used trades places with the coldest idle resident if it is clearly hotter. The margin keeps
experts that are used just once from pushing out the others. It widens while the cache misses nearly as often as a
random one would: heat then foretells nothing, and a trade would cost the link a victim's way back for no gain.

A list of moves is their number, then two words for each: the place in host memory, and the place that it goes to.
"""

import math
from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.elementary import exp2, reciprocal
from strata.kernels.lanes import (
    Float,
    Int,
    Ints,
    Maybe,
    Reals,
    Shared,
    Words,
    as_reals,
    as_words,
    await_earlier,
    bits_of,
    float_of_bits,
    fma,
    group,
    group_barrier,
    lane,
    load,
    max_across,
    maximum,
    minimum,
    num_teams,
    row_at,
    shared,
    span,
    spread,
    store,
    sum_across,
    sweep,
    tally,
    team,
    team_barrier,
    to_float,
    uniform,
    unit,
    where,
)
from strata.kernels.sizes import JOB_COUNT, JOB_EXPERT, JOB_WORDS, LANES, ROW_COUNT

# Of an expert's heat, a row takes away this share. A use adds 1.
_FADE, _MARGIN = 0.03, 0.8
# What an idle expert gains if its logit in the pass's first row equals the last chosen one's. Each unit less halves it.
_NEARLY = 0.15
# Thrashing is the recent misses over those of random residents. From here on it widens the margin, by 2 when it is 1.
_THRASHING, _WIDENING = 0.75, 8.0
_LOG2_KEPT = math.log2(1 - _FADE)
# In place of a key.
_IDLE, _HIT = -1, -2

# For each expert: its key as a miss and as a victim, its place for this pass, and its place from now on.
Tables = tuple[Shared, Shared, Shared, Words]


def admit(num_vectors: int) -> Any:
    """Update the heats from the pass's last `max_rows`, list the moves, and make the jobs name places. One group.

    With no `may_move`, nothing moves. With `may_land`, the misses that are not admitted are moved too, for this pass
    alone, to places from `num_resident` on. The sums of two vectors of `counts` gain the pass's distinct experts and
    its misses. After the `heats` comes a vector for the thrashing.
    """
    room = num_vectors * LANES
    tally_room = room + LANES
    # A key is a heat's high bits and an expert's number, so that the greatest key names the expert too.
    number_bits = (1 << (room - 1).bit_length()) - 1
    heat_bits = 0x7FFFFFFF - number_bits

    @device_func
    def greatest(keys: Shared) -> Int:
        best = spread(_IDLE)
        for first in sweep(0, room, LANES):
            best = maximum(best, load(keys, first))
        return max_across(best)

    @device_func
    def count(wanted: Shared) -> tuple[Ints, Ints]:
        """Each lane's part of the pass's distinct experts, and of its misses."""
        used, absent = spread(0), spread(0)
        for first in sweep(0, room, LANES):
            used += where(load(wanted, first) == _IDLE, 0, 1)
            absent += where(load(wanted, first) >= 0, 1, 0)
        return used, absent

    @device_func
    def choose(tables: Tables, moves: Words, num_misses: Int, margin: Float, num_resident: Int, may_land: Int) -> None:
        """Pair the hottest misses with the coldest residents. Once a miss is not admitted, no later one is."""
        (wanted, spare, held, places), num_admitted = tables, uniform(0)
        for move in span(num_misses):
            hottest, coldest = greatest(wanted), greatest(spare)
            gain = float_of_bits(hottest & heat_bits) - float_of_bits(heat_bits - (coldest & heat_bits))
            expert, victim = hottest & number_bits, maximum(coldest, 0) & number_bits
            is_admitted, source = (coldest >= 0) & (gain > margin), held[expert]
            target = where(is_admitted, held[victim], where(may_land != 0, num_resident + move, source))
            team_barrier()
            moves[1 + 2 * move], moves[2 + 2 * move] = source - num_resident, target
            held[expert], wanted[expert] = target, _IDLE
            if is_admitted:
                places[expert], places[victim], spare[victim] = target, source, _IDLE
                num_admitted += 1
            team_barrier()
        moves[0] = where(may_land != 0, num_misses, num_admitted)

    @kernel
    def admit(
        rows: Words,
        logits: Reals,
        experts: Words,
        scores: Reals,
        jobs: Words,
        places: Words,
        heats: Reals,
        counts: Words,
        moves: Words,
        num_experts: Int,
        num_used: Int,
        num_resident: Int,
        max_rows: Int,
        may_move: Int,
        may_land: Int,
    ) -> None:
        if group() > 0:
            return
        # The first holds each expert's uses until it gets the misses' keys, and the second its heat until the others'.
        wanted, spare, held = as_words(shared(tally_room)), as_words(shared(room)), as_words(shared(room))
        start, step = team() * LANES, num_teams() * LANES
        for first in span(start, room, step):
            store(wanted, first, spread(0))
            store(as_reals(spare), first, load(heats, first))
            store(held, first, load(places, first))
        thrashing, used_before, absent_before = load(heats, room), load(counts, 0), load(counts, LANES)
        await_earlier()
        num_jobs, least_score = jobs[JOB_COUNT], scores[num_used - 1]
        num_rows, end = minimum(rows[ROW_COUNT], max_rows), rows[ROW_COUNT] * num_used
        group_barrier()
        for first in span(end - num_rows * num_used + start, end, step):
            a = first + lane()
            tally(wanted, where(a < end, experts[minimum(a, end - 1)], room + lane()))
        group_barrier()
        kept = exp2(spread(to_float(num_rows) * _LOG2_KEPT))
        # A use counts as if it lay evenly over the pass's rows.
        weight = (1.0 - kept) / (to_float(num_rows) * _FADE)
        for first in span(start, room, step):
            uses, is_absent, number = load(wanted, first), load(held, first) >= num_resident, first + lane()
            # A logit that is not a number fails the comparison, and so cannot spoil a heat for good.
            short = logits[minimum(number, num_experts - 1)] - least_score
            gain = where(uses > 0, to_float(uses) * weight, where(short <= 0.0, _NEARLY * exp2(short), 0.0))
            heat = fma(load(as_reals(spare), first), kept, gain)
            rank = bits_of(heat) & heat_bits
            store(heats, first, heat)
            store(wanted, first, where(uses > 0, where(is_absent, rank | number, _HIT), _IDLE))
            store(spare, first, where(uses > 0, _IDLE, where(is_absent, _IDLE, (heat_bits - rank) | number)))
        group_barrier()
        if team() > 0:
            return
        if may_move != 0:
            used, absent = count(wanted)
            store(counts, 0, used_before + used)
            store(counts, LANES, absent_before + absent)
            absent_share = to_float(maximum(num_experts - num_resident, 1)) * reciprocal(to_float(num_experts))
            num_misses, by_chance = sum_across(absent), to_float(sum_across(used)) * absent_share
            store(heats, room, fma(to_float(num_misses) * reciprocal(by_chance) - thrashing, _FADE, thrashing))
            margin = fma(maximum(max_across(thrashing) - _THRASHING, 0.0), _WIDENING, _MARGIN)
            choose((wanted, spare, held, places), moves, num_misses, margin, num_resident, may_land)
        for first in span(0, num_jobs, LANES):
            word = minimum(first + lane(), num_jobs - 1) * JOB_WORDS + JOB_EXPERT
            place = held[jobs[word]]
            team_barrier()
            jobs[word] = place

    return admit


def exchange() -> Any:
    """Carry out the moves for one matrix of `num_words` an expert, a multiple of 16, with `num_units` teams.

    A victim takes the place of the expert that replaces it, so the link carries both directions at once.
    """

    @kernel
    def exchange(
        moves: Words,
        resident: Words,
        in_host: Words,
        landing: Maybe[Words],
        num_resident: Int,
        num_words: Int,
        num_units: Int,
    ) -> None:
        for move in span(moves[0] if unit() < num_units else uniform(0)):
            source, place = row_at(in_host, moves[1 + 2 * move], num_words), moves[2 + 2 * move]
            if place < num_resident:
                target = row_at(resident, place, num_words)
                for i in span(unit() * LANES, num_words, num_units * LANES):
                    arriving, leaving = load(source, i), load(target, i)
                    store(target, i, arriving)
                    store(source, i, leaving)
            else:
                target = row_at(landing, place - num_resident, num_words)
                for i in span(unit() * LANES, num_words, num_units * LANES):
                    store(target, i, load(source, i))

    return exchange
