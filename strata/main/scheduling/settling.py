"""What a step's rows mean: tokens are picked, bets are won or lost, and the drafter learns what came out."""

import time
from collections.abc import Callable

import numpy as np

from strata.main.picking import BadLogits, Scores
from strata.main.scheduling.answer import Answer
from strata.main.scheduling.scheduler import Scheduler
from strata.main.scheduling.step import Piece, Step


def settle(scheduler: Scheduler, step: Step, rows: np.ndarray, score: Callable[[np.ndarray], Scores]) -> None:
    """Steps must be settled in the order that they were planned. `score` is the head."""
    drafter, start_s = scheduler.drafter, time.perf_counter()
    returned, judged, start = [], [], 0
    for piece in step.pieces:
        returned.append(rows[start : start + piece.span.num_returned])
        judged.append(returned[-1][len(returned[-1]) - _num_judged(piece) :])
        start += piece.span.num_returned
    num_right = [0 if piece.window else piece.span.num_returned for piece in step.pieces]
    if any(map(len, judged)):
        scores, first_row = score(judged[0] if len(judged) == 1 else np.concatenate(judged)), 0
        for index, piece in enumerate(step.pieces):
            if len(judged[index]):
                count = _judge(scheduler, piece, scores, first_row)
                num_right[index] = count if piece.window or not count else num_right[index]
                first_row += len(judged[index])
    if step.kind != "chunk":
        scheduler.totals.head_s += time.perf_counter() - start_s

    if step.forget:
        drafter.forget(step.forget)
    for piece, own, count in zip(step.pieces, returned, num_right, strict=True):
        _follow(scheduler, piece, own[:count])


def _num_judged(piece: Piece) -> int:
    """The head sees every row of a window that may be right, and the last row of a prompt."""
    answer, span = piece.answer, piece.span
    if not (answer and span.num_rows):
        return 0
    if piece.window:
        return span.num_rows if piece.window in answer.windows else 0
    return int(span.position + span.num_rows == len(answer.tokens) and not answer.end)


def _judge(scheduler: Scheduler, piece: Piece, scores: Scores, first_row: int) -> int:
    answer, totals = piece.answer, scheduler.totals
    assert answer
    if piece.window:
        answer.windows.popleft()
    else:
        _note_read(scheduler, answer, len(answer.tokens))
    drafts, num_windows = piece.tokens[1:] if piece.window else (), answer.num_windows
    count = answer.judge(drafts, scores, first_row)
    if isinstance(answer.end, BadLogits):
        scheduler.store.distrust(answer)
    totals.generated_tokens += count
    if answer.num_windows > num_windows:
        totals.windows += 1
        totals.drafted += len(drafts)
        totals.accepted += count - 1
    if answer.windows:
        (bet,) = answer.windows
        has_won = (bet.position, bet.tokens[0]) == (len(answer.tokens) - 1, answer.tokens[-1]) and not answer.end
        scheduler.bets.note(bet.chance, has_won)
        totals.bets_won += has_won
        if has_won:
            scheduler.invite_bet()
        else:
            answer.windows.clear()
    return count


def _note_read(scheduler: Scheduler, answer: Answer, length: int) -> None:
    answer.num_restored = length
    if length > answer.num_done:
        scheduler.totals.prompt_tokens += max(min(length, len(answer.request.prompt)) - answer.num_done, 0)
        answer.note_read(length)


def _follow(scheduler: Scheduler, piece: Piece, right_rows: np.ndarray) -> None:
    """Take the drafter through what the stages did for this piece, leaving out rows that were wrong."""
    drafter, span, answer = scheduler.drafter, piece.span, piece.answer
    if piece.saved:
        piece.saved.is_stored = True
    if answer and span.num_rows and not piece.window:
        _note_read(scheduler, answer, span.position + span.num_rows)
    if not (answer and answer.request.draft):
        if span.reset or span.restore:
            drafter.reset(span.slot)
        return
    if span.restore:
        drafter.restore(span.slot, span.restore)
    elif span.reset:
        drafter.reset(span.slot)
    if len(right_rows):
        drafter.feed(span.slot, answer.tokens, span.position + span.num_rows - span.num_returned, right_rows)
    if span.save:
        drafter.save(span.slot, span.save)
