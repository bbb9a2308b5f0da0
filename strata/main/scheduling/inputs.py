"""From tokens to what the first stages take: embeddings or images' rows, and rows of the n-gram table."""

from collections.abc import Sequence

import numpy as np

from strata.errors import StrataError
from strata.link.batch import Batch
from strata.main.head import embed
from strata.main.scheduling.step import ScheduledSpan
from strata.model.blocks.ple import NgramTable
from strata.model.files.tensor_types import decode_picked_rows
from strata.model.model import Model


def check_tokens(model: Model, tokens: Sequence[int], max_context: int, answer_room: int) -> None:
    """Refuse tokens that the model lacks, or that leave less than `answer_room` of the context."""
    if not tokens:
        raise StrataError("The prompt has no tokens. Give some text.")
    if len(tokens) + answer_room > max_context:
        no_room = "leaves no room for an answer in" if len(tokens) <= max_context else "does not fit"
        raise StrataError(
            f"The prompt has {len(tokens)} tokens, which {no_room} a context of {max_context}. "
            f"Shorten the prompt{context_remedy(max_context, model.geometry.context_length)}"
        )
    check_ids(model, tokens)


def context_remedy(max_context: int, trained_context: int) -> str:
    """The end of a sentence that asks for fewer tokens. A longer context helps only below the trained length."""
    return ", or raise --max-context." if max_context < trained_context else ": the model was trained for no more."


def check_ids(model: Model, tokens: Sequence[int]) -> None:
    vocab_size = model.geometry.vocab_size
    if not all(issubclass(kind, int | np.integer) for kind in set(map(type, tokens))):
        raise StrataError("A token id is not a whole number. Give ids from the model's tokenizer.")
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab_size:
            raise StrataError(f"The model has no token {token}. Use ids from 0 to {vocab_size - 1}.")


def batch_of(model: Model, items: Sequence[ScheduledSpan], forget: tuple[int, ...]) -> Batch:
    """A batch for the pipeline. Each row is an embedding, followed by the token's rows of the n-gram table."""
    table, width = model.table, model.geometry.width
    tokens = [token for item in items for token in item.tokens]
    rows, grids, start = np.empty((len(tokens), width + (table.width if table else 0)), np.float32), {}, 0
    if any(item.window for item in items):
        rows[:, :width] = model.recent_embeddings.get(tokens)
    elif tokens:
        embed(model, tokens, rows[:, :width])
    if tokens and table:
        decode_picked_rows(table.tensor, _table_ids(table, items).ravel(), rows[:, width:])
    for item in items:
        if item.tokens and (images := item.images):
            images.overlay(rows[start : start + len(item.tokens), :width], item.span.position)
            grids[item.span.slot] = images.grids
        start += len(item.tokens)
    disk = tuple(item.disk for item in items if item.disk)
    return Batch(tuple(item.span for item in items), rows, forget, grids=grids, disk=disk)


def _table_ids(table: NgramTable, items: Sequence[ScheduledSpan]) -> np.ndarray:
    """All spans are hashed as one text, each after the tokens that it reaches back to, so slots share the overhead."""
    reach = len(table.multipliers) - 1
    text: list[int] = []
    wanted: list[int] = []
    for item in items:
        if item.tokens:
            known = item.span.position - len(item.lead)
            text += [table.boundary] * max(reach - known, 0)
            text += [*item.history[max(known - reach, 0) : known], *item.lead]
            wanted += range(len(text) - reach, len(text) - reach + len(item.tokens))
            text += item.tokens
    ids = table.row_ids(text, reach, len(text))
    return ids if len(ids) == len(wanted) else ids[wanted]
