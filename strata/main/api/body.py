"""Reads a request's body, within the limits on its size and nesting."""

import json
import math
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from strata.main.api.errors import ApiError

MAX_DEPTH = 64
_Model = TypeVar("_Model", bound=BaseModel)


async def receive_body(request: Request, max_mib: int) -> bytes:
    too_large = ApiError(413, f"The request is over {max_mib} MiB. Send less, or raise --max-body-mib.", "too_large")
    if int(request.headers.get("content-length", 0)) > max_mib << 20:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_mib << 20:
            raise too_large
    return bytes(body)


def parse_body(body: bytes, kind: type[_Model]) -> _Model:
    try:
        value = _checked(json.loads(body), MAX_DEPTH)
    except RecursionError:
        _refuse_nesting()
    except ValueError as error:
        raise ApiError(400, f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The request's body must be a JSON object.")
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        field = ".".join(map(str, first["loc"]))[:200]
        cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise ApiError(400, f"{field}: {cause.removeprefix('Value error, ')}.", param=field) from None


def _refuse_nesting() -> NoReturn:
    raise ApiError(400, f"The request's JSON is nested more than {MAX_DEPTH} deep. Flatten it.") from None


def _checked(value: Any, depth_left: int) -> Any:
    if isinstance(value, str):
        # An agent that shortens a tool's output may cut a surrogate pair, and would resend the half for ever.
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a finite number")
    if not isinstance(value, dict | list):
        return value
    if depth_left == 0:
        _refuse_nesting()
    if isinstance(value, list):
        return [_checked(item, depth_left - 1) for item in value]
    return {_checked(key, 0): _checked(item, depth_left - 1) for key, item in value.items()}
