"""`strata serve`: listen, load the model, answer until a signal comes, and drain."""

import logging
import os
import signal
import threading
from argparse import Namespace
from contextlib import suppress
from dataclasses import fields, replace

from strata.cli.engine import open_engine
from strata.cli.inputs import read_text
from strata.cli.options import from_flags, open_model
from strata.errors import StrataError
from strata.main.api.options import ServerOptions
from strata.main.api.prompting import Prompter
from strata.main.api.server import listen, serving, shorten_pauses
from strata.main.api.service import Service
from strata.main.sampler import SamplingOptions
from strata.model.architectures import Model

log = logging.getLogger(__name__)


class _Terminated(BaseException):
    """SIGTERM, raised in the main thread as Ctrl-C is."""


def serve(arguments: Namespace) -> None:
    def terminate(*_: object) -> None:
        raise _Terminated

    signal.signal(signal.SIGTERM, terminate)
    options = replace(from_flags(ServerOptions, arguments), api_key=_api_key(arguments))
    with suppress(_Terminated), listen(options) as listener:
        model = open_model(arguments.model)
        service = Service(arguments.alias or model.name, _prompter(arguments, model), options)
        with serving(service, listener) as url:
            log.info("loading %s; %s/health answers 503 until then", service.name, url)
            with open_engine(arguments, model) as engine:
                shorten_pauses()
                with suppress(_Terminated, KeyboardInterrupt):
                    service.engine = engine
                    log.info("serving %s on %s", service.name, url)
                    _wait_for_signal()
                log.info(
                    "finishing accepted requests, for up to %d s; signal again to stop now", options.drain_timeout_s
                )
                engine.drain(options.drain_timeout_s)


def _wait_for_signal() -> None:
    # The system may hand a signal to any thread, and Python then sees it only when this one wakes.
    never = threading.Event()
    while not never.wait(0.5):
        pass


def _api_key(arguments: Namespace) -> str | None:
    # Taken out of the environment, which local workers inherit.
    key = os.environ.pop("STRATA_API_KEY", None)
    if arguments.api_key_file is not None:
        key = read_text(arguments.api_key_file)
    elif arguments.api_key is not None:
        key = arguments.api_key
    if key is None:
        return None
    key = key.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise StrataError("The API key is empty, or is not one line of ASCII. Make one with `openssl rand -hex 24`.")
    return key


def _prompter(arguments: Namespace, model: Model) -> Prompter:
    metadata = dict(model.file.metadata)
    if arguments.chat_template is not None:
        metadata["tokenizer.chat_template"] = read_text(arguments.chat_template)
    flags = {field.name: getattr(arguments, field.name) for field in fields(SamplingOptions)}
    sampling = {name: value for name, value in flags.items() if value is not None}
    return Prompter(metadata, model.geometry.vocab_size, arguments.max_context, sampling)
