"""`strata run`: answer one prompt, or chat in the terminal."""

import json
import logging
import secrets
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from strata import host
from strata.cli.inputs import read_bytes, read_prompt_ids
from strata.cli.options import EngineArguments, json_switch
from strata.device.target import TARGETS
from strata.errors import StrataError, printable
from strata.main.api.prompt.limited_template import LimitedTemplate
from strata.main.engine import Engine
from strata.main.generation import Generation
from strata.main.request import Finished, Reading, Request, Token
from strata.main.sampler import SamplingOptions
from strata.main.scheduling.inputs import check_tokens
from strata.main.tokenizer import Tokenizer
from strata.main.vision.choice import choose_vision
from strata.main.vision.images import NO_TOWER
from strata.model.model import Model
from strata.options import MAX_CONTEXT, option, overrides, switch, whole
from strata.progress import progress_bar

log = logging.getLogger(__name__)

# Control characters other than tab and newline, which a model must not be able to drive a terminal with.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {9, 10})


@dataclass(frozen=True, kw_only=True)
class Arguments(EngineArguments):
    prompt: str | None = option(
        None, "-p --prompt", "TEXT", str, "with no prompt, chat in the terminal", choice="prompt"
    )
    prompt_ids: Path | None = option(None, "--prompt-ids", "FILE", Path, "a JSON list of token ids", choice="prompt")
    images: tuple[Path, ...] = option((), "--image", "FILE", Path, "show it with the first message", repeats=True)
    raw: bool = switch("--raw", "do not put the prompt through the chat template")
    system: str | None = option(None, "--system", "TEXT", str, "a system message")
    max_tokens: int = option(MAX_CONTEXT, "-n --max-tokens", "N", whole(1), "the longest answer (the context's end)")
    ignore_eos: bool = switch("--ignore-eos", "do not stop at the end of a reply")
    json: bool = json_switch()
    sampling: dict[str, Any] = overrides(SamplingOptions)


@dataclass(frozen=True)
class _Answer:
    """`tokens` ends with the stop token, if one came; `text` leaves it out."""

    tokens: list[int]
    text: str
    prompt_tokens: int
    cached_tokens: int
    prompt_tok_s: float
    decode_tok_s: float
    windows: int
    drafted: int
    accepted: int
    state_hash: str | None


class _Answerer:
    """Answers prompts as the options say, showing the text as it comes unless JSON is wanted."""

    def __init__(self, arguments: Arguments, model: Model) -> None:
        metadata = model.file.metadata
        self._sampling = SamplingOptions.from_metadata(metadata, **{"seed": secrets.randbits(32)} | arguments.sampling)
        self._max_tokens, self._is_quiet = arguments.max_tokens, arguments.json
        try:
            self.tokenizer: Tokenizer | None = Tokenizer(metadata)
        except StrataError:
            if not arguments.prompt_ids:
                raise
            log.warning("this model's tokenizer is not one that Strata has, so the answer is shown as ids")
            self.tokenizer = None
        self._stop_ids = self.tokenizer.stop_ids if self.tokenizer and not arguments.ignore_eos else frozenset()

    def request(self, prompt: Sequence[int], **options: Any) -> Request:
        return Request(prompt, self._max_tokens, self._sampling, self._stop_ids, **options)

    def follow(self, generation: Generation, max_context: int) -> _Answer:
        stream = self.tokenizer.stream() if self.tokenizer else None
        tokens, pieces = [], []
        with generation, progress_bar("read", len(generation.request.prompt), "token") as bar:
            for event in generation:
                if isinstance(event, Reading):
                    bar.update(event.num_read - bar.n)
                elif isinstance(event, Token):
                    bar.close()
                    tokens.append(event.id)
                    if event.id not in self._stop_ids:
                        pieces.append(self._show(stream.push(event.id) if stream else f"{event.id} "))
                elif isinstance(event, Finished):
                    end = event
        pieces.append(self._show(stream.flush() if stream else ""))
        self._show("\n")
        if end.reason == "length" and end.num_prompt + len(tokens) == max_context:
            log.warning("the answer filled the context of %d tokens", max_context)
        num_read = end.num_prompt - end.num_cached
        speeds = num_read / end.prompt_s, (len(tokens) - 1) / end.decode_s if end.decode_s else 0.0
        counts = end.windows, end.drafted, end.accepted
        return _Answer(tokens, "".join(pieces), end.num_prompt, end.num_cached, *speeds, *counts, end.state_hash)

    def _show(self, text: str) -> str:
        if not self._is_quiet:
            print(text.translate(_CONTROLS) if sys.stdout.isatty() else text, end="", flush=True)
        return text


def main(arguments: Arguments) -> None:
    is_chat = arguments.prompt is None and arguments.prompt_ids is None
    if is_chat and (arguments.json or arguments.raw):
        raise StrataError("--json and --raw need a prompt. Give -p TEXT or --prompt-ids FILE.")
    if arguments.system is not None and (arguments.raw or arguments.prompt_ids):
        raise StrataError("--system needs the chat template. Leave out --raw and --prompt-ids.")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    model = arguments.open_model(reads_text=arguments.prompt_ids is None)
    answerer = _Answerer(arguments, model)
    pictures = [(read_bytes(path), printable(str(path))) for path in arguments.images]
    if pictures:
        arguments = _with_tower(arguments, model, pictures)
    if is_chat:
        with _chat_asker(arguments, model, answerer) as ask, arguments.open_engine(model) as engine:
            _chat(engine, answerer, ask, pictures)
        return

    prompt = _prompt(arguments, model, answerer)
    check_tokens(model, prompt, arguments.context_limit(model), answer_room=1)
    with arguments.open_engine(model) as engine:
        request = answerer.request(prompt, reuse=bool(arguments.disk.folder), hash_state=arguments.json)
        answer = answerer.follow(engine.submit(_showing(request, pictures, engine)), engine.max_context)
        totals = engine.status().totals
    if arguments.json:
        experts = {"expert_hit_rate": totals.expert_hit_rate, "expert_fetched_bytes": totals.expert_bytes}
        print(json.dumps(vars(answer) | experts))
    log.info(
        "read %d tokens at %.1f a second, and wrote %d at %.1f",
        *(answer.prompt_tokens - answer.cached_tokens, answer.prompt_tok_s, len(answer.tokens), answer.decode_tok_s),
    )


_Messages = list[dict[str, Any]]
_Pictures = Sequence[tuple[bytes, str]]  # Each file's bytes and name.


def _with_tower(arguments: Arguments, model: Model, pictures: _Pictures) -> Arguments:
    """The arguments with the tower named, so that the plan keeps it. A bad picture is refused before anything loads."""
    options = arguments.placement.vision
    if not (vision := choose_vision(model, options, TARGETS["cpu-portable"])):
        raise StrataError(NO_TOWER)
    for picture in pictures:
        vision.reader.read(*picture).check()
    options = replace(options, mmproj=Path(vision.tower.file.source))
    return replace(arguments, placement=replace(arguments.placement, vision=options))


def _question(text: str, num_pictures: int) -> dict[str, Any]:
    parts = [*[{"type": "image"}] * num_pictures, {"type": "text", "text": text}]
    return {"role": "user", "content": parts if num_pictures else text}


def _showing(request: Request, pictures: _Pictures, engine: Engine) -> Request:
    """With the pictures in the places that its prompt has for them, all of which come before its boundaries."""
    if not pictures:
        return request
    assert engine.images
    prompt, images = engine.images.expand(request.prompt, [engine.images.read(*picture) for picture in pictures])
    boundaries = [place + len(prompt) - len(request.prompt) for place in request.boundaries]
    return replace(request, prompt=prompt, images=images, boundaries=boundaries)


@contextmanager
def _chat_asker(arguments: Arguments, model: Model, answerer: _Answerer) -> Iterator[Callable[[_Messages], Request]]:
    opening = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]

    def ask(messages: _Messages) -> Request:
        prompt, reply_start = template.encode(opening + messages)
        return answerer.request(prompt, boundaries=[reply_start])

    with closing(LimitedTemplate(model.file.metadata)) as template:
        template.check()
        yield ask


def _prompt(arguments: Arguments, model: Model, answerer: _Answerer) -> Sequence[int]:
    if arguments.prompt_ids:
        return read_prompt_ids(arguments.prompt_ids)
    assert answerer.tokenizer and arguments.prompt is not None
    if arguments.raw:
        return answerer.tokenizer.encode(arguments.prompt, add_bos=True)
    with _chat_asker(arguments, model, answerer) as ask:
        return ask([_question(arguments.prompt, len(arguments.images))]).prompt


def _chat(engine: Engine, answerer: _Answerer, ask: Callable[[_Messages], Request], pictures: _Pictures) -> None:
    log.info("Type a message. Ctrl-C stops an answer, /clear starts again, and %s leaves.", host.END_OF_INPUT)
    messages: _Messages = []
    for line in _typed_lines():
        if line == "/clear":
            messages = []
            continue
        asked = [*messages, _question(line, 0 if messages else len(pictures))]
        try:
            generation = engine.submit(_showing(ask(asked), pictures, engine))
            with _cancelling_on_interrupt(generation):
                answer = answerer.follow(generation, engine.max_context)
        except StrataError as error:
            log.error("%s The conversation is kept; /clear empties it.", error)
            continue
        messages = [*asked, {"role": "assistant", "content": answer.text}]


@contextmanager
def _cancelling_on_interrupt(generation: Generation) -> Iterator[None]:
    """The first Ctrl-C ends only the answer, and what there is of it stays in the conversation. A second raises."""

    def cancel(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        generation.cancel()

    previous = signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _typed_lines() -> Iterator[str]:
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        host.enable_line_editing()
    while True:
        try:
            line = input("> " if is_terminal else "").strip()
        except EOFError:
            if is_terminal:
                print()
            return
        if line:
            yield line
