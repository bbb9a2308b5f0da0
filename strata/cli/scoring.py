"""`strata logpos` and `strata kl`."""

from argparse import Namespace
from pathlib import Path

from strata.cli.inputs import read_prompt_ids, read_text
from strata.cli.options import open_model, placement
from strata.errors import StrataError
from strata.main.drafting import DraftOptions
from strata.main.engine import Engine
from strata.main.inputs import check_tokens
from strata.main.tokenizer import Tokenizer
from strata.measure.dump import open_dump
from strata.measure.kl import kl
from strata.model.architectures import Model
from strata.progress import progress_bar


def logpos(arguments: Namespace) -> None:
    if not (arguments.out or arguments.append_to):
        raise StrataError("There is nowhere to write the dump. Give --out DUMP, or set STRATA_LOGPOS.")
    if bool(arguments.texts) == bool(arguments.prompt_ids):
        raise StrataError("Give either text files or --prompt-ids FILE.")
    where, model = placement(arguments), open_model(arguments.model)
    texts, start = _texts(arguments, model), arguments.split_at
    out = arguments.out or Path(arguments.append_to)
    for source in (*arguments.texts, arguments.prompt_ids, Path(model.file.source)):
        if source and source.exists() and out.exists() and out.samefile(source):
            raise StrataError(f"The dump would overwrite {source}, which this command reads. Choose another name.")
    options = {"top_k": arguments.top_k, "extra_id": arguments.extra_id, "baseline": arguments.ids}
    with (
        open_dump(out, append=not arguments.out, **options) as dump,
        Engine(model, where, drafting=DraftOptions(spec=0)) as engine,
        progress_bar("score", sum(len(tokens) - 1 - start for tokens in texts), "token") as bar,
    ):
        for tokens in texts:
            for position, logits in enumerate(engine.logits(tokens[:-1], start), start):
                dump.write(position, tokens[position + 1], logits)
                bar.update()


def compare(arguments: Namespace) -> None:
    print(kl(arguments.baseline, arguments.dump).report())


def _texts(arguments: Namespace, model: Model) -> list[list[int]]:
    if arguments.prompt_ids:
        texts = [read_prompt_ids(arguments.prompt_ids)]
    else:
        tokenizer = Tokenizer(model.file.metadata)
        texts = [tokenizer.encode(read_text(path), add_bos=True) for path in arguments.texts]
    for path, tokens in zip(arguments.texts or [arguments.prompt_ids], texts, strict=True):
        if len(tokens) < arguments.split_at + 2:
            raise StrataError(
                f"{path} has {len(tokens)} tokens, so no position from {arguments.split_at} on has a next one. "
                "Give a longer text" + (", or lower --split-at." if arguments.split_at else ".")
            )
        try:
            check_tokens(model, tokens, arguments.max_context, answer_room=0)
        except StrataError as error:
            raise StrataError(f"{path}: {error}") from None
    return texts
