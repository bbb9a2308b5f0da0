"""The gated delta net for prefill on a GPU with `cp.async`, in three launches. The bits are those of `general`.

Only the recurrence must go row by row. `prepare` makes all the rows' inputs beforehand, `recur` replaces their values
with the heads' outputs, and `finish` encodes those. A row of `inputs` is laid out as `place_of` says.
After the pass's own rows, from `kept_start` on, each slot has room for the kept rows that it replays.
"""

from typing import Any

from numba_dpex import device_func, kernel

from strata.kernels.delta_net.general import make_gated_norm, span_start
from strata.kernels.delta_net.inputs import GATES, KEY, QUERY, VALUE, Head, make_input_steps, ring_shape
from strata.kernels.lanes import (
    Float,
    Floats,
    Int,
    Maybe,
    Reals,
    Registers,
    Shared,
    Words,
    finish_copies,
    float_registers,
    fma,
    group,
    item,
    lane,
    load,
    load_packed,
    maximum,
    minimum,
    own,
    row_at,
    shared,
    span,
    start_copy,
    swap_in_step,
    team,
    unit,
    where,
)
from strata.kernels.sizes import (
    BLOCK,
    KEY_PARTS,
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

# Rows that are copied to shared memory together.
_BATCH = 16
# A team's lanes are (parts of the keys, pairs of value columns). With two columns, each key that is read serves twice.
_TEAM_PAIRS, _HALF_TEAM = LANES // KEY_PARTS, LANES // 2
# The pass's rows, the first of them that is the slot's, and `kept_start`.
_SlotRows = tuple[Words, Int, Int]


@device_func
def _input_row(rows: Words, start: Int, position: Int, kept_start: Int) -> Int:
    """Of a position of the slot whose rows in this pass begin at `start`."""
    mine = rows + start * ROW_WORDS
    kept = kept_start + mine[ROW_SLOT] * MAX_UNCERTAIN_ROWS + position - mine[ROW_ABSORBED]
    return where(position >= mine[ROW_POSITION], start + position - mine[ROW_POSITION], kept)


def prepare(head_size: int, num_taps: int) -> Any:
    """Convolve and norm the inputs. One team takes one query head, key head, value head or pair of gates of a row."""
    prepare_kind, _, place_of, _ = make_input_steps(head_size, num_taps)
    ring_rows, input_size = ring_shape(head_size, num_taps)

    @kernel
    def prepare(
        rows: Words,
        projected: Reals,
        stride: Int,
        rings: Reals,
        inputs: Reals,
        input_stride: Int,
        kept_start: Int,
        num_key_heads: Int,
        num_heads: Int,
        beta_start: Int,
        alpha_start: Int,
        vectors: Reals,
        epsilon: Float,
    ) -> None:
        num_pieces = 2 * (num_key_heads + num_heads)
        row, piece = unit() // num_pieces, unit() % num_pieces
        if row >= rows[ROW_COUNT]:
            return
        kind, head = piece // num_key_heads, piece % num_key_heads
        if kind >= VALUE:
            kind, head = (piece - 2 * num_key_heads) // num_heads + VALUE, (piece - 2 * num_key_heads) % num_heads
        start, position = row - row, rows[row * ROW_WORDS + ROW_POSITION]
        while rows[start * ROW_WORDS + ROW_SLOT] != rows[row * ROW_WORDS + ROW_SLOT]:
            start += rows[start * ROW_WORDS + ROW_END] - rows[start * ROW_WORDS + ROW_POSITION]
        mine, this_head = rows + start * ROW_WORDS, (head, num_key_heads, num_heads, beta_start, alpha_start)
        ring = row_at(rings, mine[ROW_SLOT] * ring_rows, num_heads * input_size) + head * input_size
        raw = ring, num_heads * input_size, row_at(projected, start, stride), stride, mine[ROW_POSITION]
        for at in span(mine[ROW_ABSORBED] if row == start else position, position + 1):
            out = row_at(inputs, _input_row(rows, start, at, kept_start), input_stride) + place_of(kind, this_head)
            prepare_kind(out, raw, this_head, at, kind, vectors + head_size, epsilon)

    return prepare


def recur(head_size: int, num_taps: int, max_teams: int) -> Any:
    """The recurrence. A group takes some value columns of a slot's head, and a lane one part of two columns' keys.

    A step multiplies the state by its own key and by the query of the step before, so one more step ends the rows.
    """
    _, remember, place_of, _ = make_input_steps(head_size, num_taps)
    ring_rows, input_size = ring_shape(head_size, num_taps)
    num_keys, group_columns = head_size // KEY_PARTS, 2 * max_teams * _TEAM_PAIRS
    num_states = 2 * num_keys
    # A staged row is pieces of four floats: the parts of the query and of the key, each with one to spare so that they
    # lie in different banks, then the group's values, then the gates.
    pitch, num_shares = num_keys + 4, head_size // group_columns
    values_start = 2 * KEY_PARTS * pitch
    gates_start = values_start + group_columns
    row_size = gates_start + 4
    room = 2 * _BATCH * row_size
    num_pieces = row_size // 4
    rows_at_once = max(max_teams * LANES // num_pieces, 1)
    num_copies = -(-num_pieces // (max_teams * LANES))

    @device_func
    def source_of(i: Int, head: Head, first_column: Int) -> Int:
        """Where float `i` of a staged row is in a row of `inputs`."""
        if i >= gates_start:
            return place_of(GATES, head)
        if i >= values_start:
            return place_of(VALUE, head) + first_column + i - values_start
        part = i // pitch
        return place_of(part // KEY_PARTS, head) + part % KEY_PARTS * num_keys + minimum(i % pitch, num_keys - 4)

    @device_func
    def copy_batch(
        staged: Shared, inputs: Reals, stride: Int, slot_rows: _SlotRows, head: Head, first_column: Int, batch: Int
    ) -> None:
        """Start to copy the steps from position `batch` on. A lane copies the same piece of several."""
        rows, start, kept_start = slot_rows
        mine = rows + start * ROW_WORDS
        first, absorbed, end = mine[ROW_POSITION], mine[ROW_ABSORBED], mine[ROW_END]
        for copy in range(num_copies):
            piece, first_r = item() % num_pieces + copy * max_teams * LANES, item() // num_pieces
            if piece < num_pieces and first_r < rows_at_once:
                source, to = inputs + source_of(4 * piece, head, first_column), staged + 4 * piece
                position = batch - where(4 * piece // (KEY_PARTS * pitch) == QUERY, 1, 0)
                if first <= position <= end - _BATCH:
                    source = row_at(source, start + position - first + first_r, stride)
                    for i in range(0, _BATCH, rows_at_once):
                        if i + rows_at_once <= _BATCH or i + first_r < _BATCH:
                            start_copy(to + (i + first_r) * row_size, source + i * stride)
                else:
                    for r in span(first_r, minimum(end + 1 - batch, _BATCH), rows_at_once):
                        row = _input_row(rows, start, maximum(minimum(position + r, end - 1), absorbed), kept_start)
                        start_copy(to + r * row_size, row_at(source, row, stride))

    @device_func
    def step(s: Registers, x: Shared, part: Int, column: Int) -> Floats:
        """S = decay * S + k (beta (v - decay * S'k))'. Gives S'q from before that, for the column `part` % 2."""
        query, key = x + (QUERY * KEY_PARTS + part) * pitch, x + (KEY * KEY_PARTS + part) * pitch
        beta, decay = load_packed(x + gates_start, 0), load_packed(x + gates_start, 1)
        keys, recalled, outs = float_registers(num_keys), float_registers(2), float_registers(2)
        for c in range(2):
            recalled[c] = outs[c] = 0.0
        for j in range(num_keys):
            keys[j] = load_packed(key, j)
            for c in range(2):
                recalled[c] = fma(s[2 * j + c], keys[j], recalled[c])
        for c in range(2):
            recalled[c] += swap_in_step(recalled[c], _TEAM_PAIRS)
        for c in range(2):
            recalled[c] += swap_in_step(recalled[c], _HALF_TEAM)
        for j in range(num_keys):
            for c in range(2):
                outs[c] = fma(s[2 * j + c], load_packed(query, j), outs[c])
        for c in range(2):
            recalled[c] = (x[values_start + column + c] - recalled[c] * decay) * beta
        for n in range(num_states):
            s[n] = fma(recalled[n % 2], keys[n // 2], s[n] * decay)
        is_first = part % 2 == 0
        kept, given = where(is_first, outs[0], outs[1]), where(is_first, outs[1], outs[0])
        pair = kept + swap_in_step(given, _TEAM_PAIRS)
        return pair + swap_in_step(pair, _HALF_TEAM)

    @kernel
    def recur(
        rows: Words,
        projected: Reals,
        stride: Int,
        rings: Reals,
        inputs: Reals,
        input_stride: Int,
        kept_start: Int,
        num_key_heads: Int,
        num_heads: Int,
        beta_start: Int,
        alpha_start: Int,
        state: Reals,
    ) -> None:
        first_column, head = group() % num_shares * group_columns, group() // num_shares % num_heads
        start = span_start(rows, group() // num_shares // num_heads)
        if start >= rows[ROW_COUNT]:
            return
        mine, this_head = rows + start * ROW_WORDS, (head, num_key_heads, num_heads, beta_start, alpha_start)
        slot, first, absorbed, end = mine[ROW_SLOT], mine[ROW_POSITION], mine[ROW_ABSORBED], mine[ROW_END]
        part, column = own(lane()) // _TEAM_PAIRS, 2 * (team() * _TEAM_PAIRS + own(lane()) % _TEAM_PAIRS)
        tile, within = (first_column + column) // LANES, (first_column + column) % LANES
        stored = row_at(state, (slot * num_heads + head) * (head_size // LANES) + tile, head_size * LANES)
        stored = stored + (part * num_keys * LANES + within)
        s, staged = float_registers(num_states), shared(room)
        for n in range(num_states):
            s[n] = where(absorbed > 0, stored[n // 2 * LANES + n % 2], 0.0)

        certain = mine[ROW_CERTAIN]
        outputs = inputs + (place_of(VALUE, this_head) + first_column + column + part % 2)
        for batch in span(absorbed - _BATCH, end + 1, _BATCH):
            finish_copies()
            now = staged + (batch + _BATCH - absorbed) % (2 * _BATCH) * row_size
            later = staged + (batch + 2 * _BATCH - absorbed) % (2 * _BATCH) * row_size
            copy_batch(later, inputs, input_stride, (rows, start, kept_start), this_head, first_column, batch + _BATCH)
            begin, stop = maximum(batch, absorbed), minimum(batch + _BATCH, end + 1)
            while begin < stop:
                pause = minimum(certain, stop) if begin < certain else stop
                for position in span(begin, pause):
                    out = step(s, now + (position - batch) * row_size, part, column)
                    # The first step has no query, and its own value is staged already.
                    row = _input_row(rows, start, maximum(position - 1, absorbed), kept_start)
                    row_at(outputs, row, input_stride)[0] = own(out)
                if pause == certain:
                    for n in range(num_states):
                        stored[n // 2 * LANES + n % 2] = own(s[n])
                begin = pause
        if first_column == 0:
            ring = row_at(rings, slot * ring_rows, num_heads * input_size) + head * input_size
            remember((ring, num_heads * input_size, row_at(projected, start, stride), stride, first), this_head, end)

    return recur


@device_func
def _whole(outputs: Reals, i: Int) -> Floats:
    return load(outputs, i)


def finish(head_size: int, gate: str) -> Any:
    """The gated norm. One team takes a head of a row. `outputs` and `z` are those of the first head."""
    finish_block = make_gated_norm(head_size, gate, _whole)

    @kernel
    def finish(
        rows: Words,
        outputs: Reals,
        output_stride: Int,
        z: Reals,
        z_stride: Int,
        num_heads: Int,
        gain: Reals,
        epsilon: Float,
        floats: Maybe[Reals],
        float_panel: Int,
        int8s: Maybe[Reals],
        int8_panel: Int,
    ) -> None:
        row, head = unit() // num_heads, unit() % num_heads
        if row >= rows[ROW_COUNT]:
            return
        mine, own_z = (
            row_at(outputs, row, output_stride) + head * head_size,
            row_at(z, row, z_stride) + head * head_size,
        )
        for i in range(0, head_size, BLOCK):
            finish_block((floats, float_panel, int8s, int8_panel), row, head, num_heads, i, mine, own_z, gain, epsilon)

    return finish
