"""The ASGI application: its routes, its middleware and its error responses."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from strata.errors import StrataError, printable
from strata.main.api import markdown, reports, tokens
from strata.main.api.access import Access
from strata.main.api.errors import ApiError, as_api_error
from strata.main.api.exchange import Exchange, send_json
from strata.main.api.formats.chat_completions import ChatBody
from strata.main.api.formats.completions import CompletionBody
from strata.main.api.formats.fields import Fields
from strata.main.api.formats.messages import MessagesBody
from strata.main.api.formats.responses import ResponsesBody
from strata.main.api.metrics import CountResponses
from strata.main.api.prompt.prompting import Prompter
from strata.main.api.query import Json
from strata.main.api.service import Service

log = logging.getLogger(__name__)


_CHUNK_BYTES = 256 << 10
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "svg": "image/svg+xml", "js": "text/javascript"}
_PAGE = {
    "/" if kind == "html" else f"/page/{file.name}": (file, media_type)
    for file in (files(__package__) / "page").iterdir()
    for kind, media_type in _MEDIA_TYPES.items()
    if file.name.endswith(f".{kind}")
}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(service: Service, is_loopback: bool) -> ASGIApp:
    app = Starlette()
    app.router.redirect_slashes = False

    def post(respond: Callable[[bytes], ASGIApp], *paths: str) -> None:
        for path in paths:
            app.router.routes.append(Route(path, _Post(service, respond), methods=["POST"]))

    def get(report: Callable[[Service], Response], *paths: str) -> None:
        async def endpoint(request: Request) -> Response:
            return report(service)

        for path in paths:
            app.add_route(path, endpoint, ["GET"])

    # OpenAI's routes also answer without /v1, since apps differ on whether a base URL includes it.
    post(partial(Exchange, service, ChatBody), "/v1/chat/completions", "/chat/completions")
    post(partial(Exchange, service, CompletionBody), "/v1/completions", "/completions")
    post(partial(Exchange, service, ResponsesBody), "/v1/responses", "/responses")
    post(partial(Exchange, service, MessagesBody), "/v1/messages")
    post(partial(_answer, service, MessagesBody, tokens.count_tokens), "/v1/messages/count_tokens")
    post(partial(_answer, service, ResponsesBody, tokens.count_input_tokens), "/v1/responses/input_tokens")
    post(partial(_answer, service, tokens.TokenizeBody, tokens.tokenize), "/tokenize")
    post(partial(_answer, service, tokens.DetokenizeBody, tokens.detokenize), "/detokenize")
    post(partial(_answer, service, ChatBody, tokens.apply_template), "/apply-template")
    post(partial(_answer, service, markdown.MarkdownBody, markdown.render), "/page/markdown")
    get(reports.models, "/v1/models", "/models")
    get(reports.model, "/v1/models/{name:path}")
    get(reports.props, "/props")
    get(reports.health, "/health", "/v1/health")
    get(reports.status, "/status")
    get(reports.metrics, "/metrics")
    for path, (file, media_type) in _PAGE.items():
        get(partial(_page_file, file.read_bytes(), media_type), path)
    for kind in (StrataError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)

    options = service.options
    guarded = Access(app, options, is_loopback, frozenset({"/health", "/v1/health", *_PAGE}))
    shared = CORSMiddleware(
        guarded,
        allow_origins=options.allowed_origins if options.api_key is None else ["*"],
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "Strata-Tools-Left-Out"],
    )
    return CountResponses(shared, service.metrics)


@dataclass(frozen=True)
class _Post:
    """An ASGI endpoint that reads the body, runs the response made of it, and cancels that if the client leaves."""

    service: Service
    respond: Callable[[bytes], ASGIApp]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self.service.bodies.receive(Request(scope, receive)) as body:
            responding = asyncio.ensure_future(self.respond(body)(scope, receive, send))
            # The body has been read, so all that is left to receive is word that the client has gone.
            leaving = asyncio.ensure_future(receive())
            try:
                await asyncio.wait((responding, leaving), return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                has_ended = not responding.cancel()
            if has_ended:
                responding.result()


def _answer(service: Service, kind: type[Fields], work: Callable[[Prompter, Any], Json], body: bytes) -> ASGIApp:
    """The response of a route that needs no engine."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        answer = await service.preparer.answer(work, kind, body)
        await send_json([answer[at : at + _CHUNK_BYTES] for at in range(0, len(answer), _CHUNK_BYTES)], send)

    return respond


def _page_file(content: bytes, media_type: str, service: Service) -> Response:
    return Response(content, headers=_PAGE_HEADERS, media_type=media_type)


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    if isinstance(error, HTTPException):
        refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {path[:200]}")
    else:
        refusal = as_api_error(error)
    log.info("%d for %s: %s", refusal.status, printable(path[:200]), printable(str(refusal)))
    response = refusal.response(path)
    response.headers.update(getattr(error, "headers", None) or {})
    return response
