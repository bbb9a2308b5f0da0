"""Every route."""

import logging
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from strata.errors import StrataError, printable
from strata.main.api import reports, tokens
from strata.main.api.access import Access
from strata.main.api.body import parse_body, receive_body
from strata.main.api.errors import ApiError, as_api_error
from strata.main.api.exchange import Exchange
from strata.main.api.formats.chat_completions import ChatBody
from strata.main.api.formats.completions import CompletionBody
from strata.main.api.formats.fields import Body, Fields
from strata.main.api.formats.messages import MessagesBody
from strata.main.api.formats.responses import ResponsesBody
from strata.main.api.metrics import CountResponses
from strata.main.api.prompting import Prompter
from strata.main.api.query import Json
from strata.main.api.service import Service

log = logging.getLogger(__name__)

_Endpoint = Callable[[Request], Awaitable[Response]]

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    "/page/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/page/{name}.js": (f"{name}.js", "text/javascript") for name in ("main", "api", "chat", "pipeline")},
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(service: Service, is_loopback: bool) -> ASGIApp:
    # FastAPI's own pages load their scripts from the internet.
    app = FastAPI(openapi_url=None, redirect_slashes=False)

    def route(method: str, endpoint: _Endpoint, *paths: str) -> None:
        for path in paths:
            app.add_api_route(path, endpoint, methods=["GET", "HEAD"] if method == "GET" else [method])

    # OpenAI's routes also answer without /v1, since apps differ on whether a base URL includes it.
    route("POST", _replying(service, ChatBody), "/v1/chat/completions", "/chat/completions")
    route("POST", _replying(service, CompletionBody), "/v1/completions", "/completions")
    route("POST", _replying(service, ResponsesBody), "/v1/responses", "/responses")
    route("POST", _replying(service, MessagesBody), "/v1/messages")
    route("POST", _working(service, MessagesBody, tokens.count_tokens), "/v1/messages/count_tokens")
    route("POST", _working(service, ResponsesBody, tokens.count_input_tokens), "/v1/responses/input_tokens")
    route("POST", _working(service, tokens.TokenizeBody, tokens.tokenize), "/tokenize")
    route("POST", _working(service, tokens.DetokenizeBody, tokens.detokenize), "/detokenize")
    route("POST", _working(service, ChatBody, tokens.apply_template), "/apply-template")
    route("GET", _reporting(service, reports.models), "/v1/models", "/models")
    route("GET", _reporting(service, reports.model), "/v1/models/{name:path}")
    route("GET", _reporting(service, reports.props), "/props")
    route("GET", _reporting(service, reports.health), "/health", "/v1/health")
    route("GET", _reporting(service, reports.status), "/status")
    route("GET", _reporting(service, reports.metrics), "/metrics")
    for path, (name, media_type) in _PAGE.items():
        route("GET", _sending(name, media_type), path)
    for kind in (StrataError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)

    options = service.options
    guarded = Access(app, options, is_loopback, frozenset({"/health", "/v1/health", *_PAGE}))
    shared = CORSMiddleware(
        guarded,
        allow_origins=options.allowed_origins if options.api_key is None else ["*"],
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After"],
    )
    return CountResponses(shared, service.metrics)


def _replying(service: Service, kind: type[Body]) -> _Endpoint:
    async def endpoint(request: Request) -> Response:
        return Exchange(service, kind, await receive_body(request, service.options.max_body_mib))

    return endpoint


def _working(service: Service, kind: type[Fields], work: Callable[[Prompter, Any], Json]) -> _Endpoint:
    async def endpoint(request: Request) -> Response:
        body = await receive_body(request, service.options.max_body_mib)
        return await service.off_loop(lambda: JSONResponse(work(service.prompter, parse_body(body, kind))))

    return endpoint


def _reporting(service: Service, report: Callable[[Service], Response]) -> _Endpoint:
    async def endpoint(request: Request) -> Response:
        return report(service)

    return endpoint


def _sending(name: str, media_type: str) -> _Endpoint:
    content = (files(__package__) / "page" / name).read_bytes()

    async def endpoint(request: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return endpoint


async def _refuse(request: Request, error: Exception) -> Response:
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
