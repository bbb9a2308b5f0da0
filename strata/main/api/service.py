"""What the routes share: the model's text side, the engine once it is loaded, and the metrics."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from strata.main.api.metrics import Metrics
from strata.main.api.options import ServerOptions
from strata.main.api.prompting import Prompter
from strata.main.generation import Generation
from strata.main.request import Request, Unavailable
from strata.main.status import Status

_Result = TypeVar("_Result")


class Generator(Protocol):
    """The part of an engine that the server uses. Neither method blocks."""

    def submit(self, request: Request) -> Generation: ...

    def status(self) -> Status: ...


class Service:
    """The server listens while the model loads, and `engine` is None until then."""

    def __init__(self, name: str, prompter: Prompter, options: ServerOptions) -> None:
        self.name, self.prompter, self.options = name, prompter, options
        self.engine: Generator | None = None
        self.started_at = int(time.time())
        self.metrics = Metrics(self.status)
        # With two, a short prompt does not wait behind a huge one. More would only contend for the interpreter.
        self._threads = ThreadPoolExecutor(2, "prompts")

    def status(self) -> Status | None:
        return self.engine.status() if self.engine else None

    def submit(self, request: Request) -> Generation:
        if self.engine is None:
            raise Unavailable("The model is still loading. Try again soon.")
        return self.engine.submit(request)

    async def off_loop(self, work: Callable[[], _Result]) -> _Result:
        """For whatever takes longer the longer a request is."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)
