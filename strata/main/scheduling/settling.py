"""What a step's rows mean: drafts are verified, tokens are picked, and the drafter learns what came out."""

from collections import abc
from dataclasses import dataclass

import numpy as np

from strata.main.drafting import Drafter
from strata.main.head import SCORED_ROWS
from strata.main.scheduling.picking import Scores
from strata.main.scheduling.step import ScheduledSpan, Step
from strata.model.blocks.race import Draw

Score = abc.Callable[[np.ndarray, abc.Sequence[Draw | None]], Scores]


@dataclass
class Outcome:
    """What came of one span. `rows` are those of its returned rows that turned out right.

    `num_prefilled` prompt tokens came through for the first time, and `num_picked` tokens were generated.
    """

    item: ScheduledSpan
    rows: np.ndarray
    num_prefilled: int = 0
    num_picked: int = 0


def verify(step: Step, rows: np.ndarray, score: Score) -> list[Outcome]:
    """Advance the step's sequences by its rows. `score` is the head."""
    outcomes, scored, draws, start = [], [], [], 0
    for item in step.items:
        stop = start + item.span.num_returned
        outcomes.append(Outcome(item, rows[start:stop]))
        _score_prompt(item, rows[start:stop], score)
        scored.append(rows[stop - _num_scored(item) : stop])
        if item.sequence:
            draws += item.sequence.picker.draws(len(item.sequence.tokens), len(scored[-1]))
        start = stop
    scores, first_row = None, 0
    if draws:
        scores = score(rows if len(draws) == len(rows) else np.concatenate(scored), draws)
    for outcome, count in zip(outcomes, map(len, scored), strict=True):
        item, sequence = outcome.item, outcome.item.sequence
        if sequence and item.span.num_rows and not item.window:
            outcome.num_prefilled = sequence.note_prefill(item.span.position + item.span.num_rows)
        if sequence and scores and count:
            if item.window:
                sequence.windows.popleft()
            outcome.num_picked = sequence.verify(item.tokens[1:] if item.window else (), scores, first_row)
            first_row += count
        if item.window or (count and not outcome.num_picked):
            outcome.rows = outcome.rows[: outcome.num_picked]
    return outcomes


def follow(drafter: Drafter, step: Step, outcomes: abc.Sequence[Outcome]) -> None:
    """Take the drafter through what the stages did, and in their order: pages are freed before any are taken."""
    if step.forget:
        drafter.forget(step.forget)
    for item in step.items:
        if item.span.restore and _is_drafted(item):
            drafter.restore(item.span.slot, item.span.restore)
        elif item.span.reset or item.span.restore:
            drafter.reset(item.span.slot)
    for outcome in outcomes:
        item, span = outcome.item, outcome.item.span
        if _is_drafted(item) and len(outcome.rows):
            position, grids = (
                span.position + span.num_rows - span.num_returned,
                item.images.grids if item.images else (),
            )
            drafter.feed(span.slot, item.history, position, outcome.rows, grids)
        if _is_drafted(item) and span.save:
            drafter.save(span.slot, span.save)
            if item.disk:
                drafter.write(span.save, item.disk.name)


def _score_prompt(item: ScheduledSpan, rows: np.ndarray, score: Score) -> None:
    """After preemption or a lost stage, rows come back that have been scored before."""
    sequence, stop = item.sequence, item.span.position + item.span.num_rows
    while sequence and len(rows) and sequence.is_scoring and sequence.num_scored < stop:
        count = min(SCORED_ROWS, min(stop, len(sequence.request.prompt) - 1) - sequence.num_scored)
        sequence.score(score(rows[sequence.num_scored - stop :][:count], ()), count)


def _is_drafted(item: ScheduledSpan) -> bool:
    return bool(item.sequence and item.sequence.request.draft)


def _num_scored(item: ScheduledSpan) -> int:
    """The head sees every row of a window that may be right, and the last row of a prompt."""
    sequence, span = item.sequence, item.span
    if not (sequence and span.num_rows):
        return 0
    if item.window:
        return span.num_rows if item.window in sequence.windows else 0
    return int(span.position + span.num_rows == len(sequence.tokens) and not sequence.end)
