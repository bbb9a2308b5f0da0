"""`strata logpos`."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from strata.cli.inputs import read_prompt_ids, read_text
from strata.cli.options import EngineArguments
from strata.errors import StrataError
from strata.main.drafting import DraftOptions
from strata.main.engine import Engine
from strata.main.scheduling.inputs import check_tokens
from strata.main.tokenizer import Tokenizer
from strata.measure.dump import DEFAULT_EXTRA_ID, DEFAULT_TOP_K, open_dump
from strata.model.model import Model
from strata.options import REQUIRED, option, whole
from strata.progress import progress_bar
from strata.worker.options import model_operand


@dataclass(frozen=True, kw_only=True)
class Arguments(EngineArguments):
    model: str = model_operand(REQUIRED)
    texts: tuple[Path, ...] = option((), "", "TEXT_FILE", Path, "texts to score", repeats=True)
    prompt_ids: Path | None = option(None, "--prompt-ids", "FILE", Path, "a JSON list of token ids, instead of texts")
    out: Path | None = option(None, "--out", "DUMP", Path, "the file to write; STRATA_LOGPOS names one to append to")
    top_k: int = option(
        DEFAULT_TOP_K, "--top-k", "K", whole(0), "likeliest tokens to list", variable="STRATA_LOGPOS_TOPK"
    )
    ids: Path | None = option(
        None, "--ids", "BASELINE", Path, "also score the tokens that this dump lists", variable="STRATA_LOGPOS_IDS"
    )
    split_at: int = option(
        0, "--split-at", "N", whole(0), "write no rows for positions below N", variable="STRATA_LOGPOS_SPLIT_AT"
    )
    extra_id: int = option(
        DEFAULT_EXTRA_ID, "--extra-id", "ID", whole(0), "the token of columns 7 and 8", variable="STRATA_LOGPOS_EXTRA"
    )


def main(arguments: Arguments) -> None:
    append_to = os.environ.get("STRATA_LOGPOS", "")
    if not (arguments.out or append_to):
        raise StrataError("There is nowhere to write the dump. Give --out DUMP, or set STRATA_LOGPOS.")
    if bool(arguments.texts) == bool(arguments.prompt_ids):
        raise StrataError("Give either text files or --prompt-ids FILE.")
    model = arguments.open_model()
    texts, start = _texts(arguments, model), arguments.split_at
    out = arguments.out or Path(append_to)
    for source in (*arguments.texts, arguments.prompt_ids, Path(model.file.source)):
        if source and source.exists() and out.exists() and out.samefile(source):
            raise StrataError(f"The dump would overwrite {source}, which this command reads. Choose another name.")
    # Scoring needs one sequence, and no more context than the longest text.
    stage = replace(arguments.placement.stage, max_context=max(map(len, texts)), num_slots=1, num_checkpoints=0)
    with (
        open_dump(
            out, append=not arguments.out, top_k=arguments.top_k, extra_id=arguments.extra_id, baseline=arguments.ids
        ) as dump,
        Engine(model, replace(arguments.placement, stage=stage), drafting=DraftOptions(spec=0)) as engine,
        progress_bar("score", sum(len(tokens) - 1 - start for tokens in texts), "token") as bar,
    ):
        for tokens in texts:
            for position, logits in enumerate(engine.logits(tokens[:-1], start), start):
                dump.write(position, tokens[position + 1], logits)
                bar.update()


def _texts(arguments: Arguments, model: Model) -> list[list[int]]:
    if arguments.prompt_ids:
        texts = [read_prompt_ids(arguments.prompt_ids)]
    else:
        tokenizer = Tokenizer(model.file.metadata)
        texts = [tokenizer.encode(read_text(path), add_bos=True) for path in arguments.texts]
    for path, tokens in zip(arguments.texts or (arguments.prompt_ids,), texts, strict=True):
        if len(tokens) < arguments.split_at + 2:
            raise StrataError(
                f"{path} has {len(tokens)} tokens, so no position from {arguments.split_at} on has a next one. "
                "Give a longer text" + (", or lower --split-at." if arguments.split_at else ".")
            )
        try:
            check_tokens(model, tokens, arguments.context_limit(model), answer_room=0)
        except StrataError as error:
            raise StrataError(f"{path}: {error}") from None
    return texts
