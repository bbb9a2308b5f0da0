"""Tools of every kind as the functions that a model calls, and the way back from such a call."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

from strata.main.api.errors import ApiError
from strata.main.api.query import Json, Tool, declare, read_arguments, to_json

Kind = Literal["function", "custom", "tool_search", "local_shell", "shell", "apply_patch"]


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    kind: Kind = "function"


@dataclass(frozen=True)
class ToolOffer:
    """A tool that a client declares. A deferred one stays out of the prompt until the conversation loads it."""

    tool: Tool
    target: ClientTool
    is_deferred: bool = False


def _object(required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required.split()}


def _one_of(values: str) -> Json:
    return {"type": "string", "enum": values.split()}


_TEXT, _WHOLE = {"type": "string"}, {"type": "integer"}
_TEXTS, _LINES = {"type": "array", "items": _TEXT}, {"type": "array", "items": _WHOLE}
_EDITS: Json = {"path": _TEXT, "view_range": _LINES, "file_text": _TEXT, "old_str": _TEXT, "new_str": _TEXT}
_EDITING = (
    "view shows a folder or a file, or its lines in view_range, [first, last] from 1. create writes file_text. "
    "str_replace replaces old_str, which must occur exactly once, with new_str."
)

# Their makers' own models know these from training, so a request holds no description or schema of them.
BUILT_IN: dict[str, tuple[str, Json]] = {
    "tool_search": ("Search for more tools, and load those that are found.", _object("query", query=_TEXT)),
    "local_shell": (
        'Run a program on the user\'s machine. command is the program and its arguments, as in ["bash", "-lc", "ls"].',
        _object(
            "command",
            command=_TEXTS,
            working_directory=_TEXT,
            timeout_ms=_WHOLE,
            env={"type": "object", "additionalProperties": _TEXT},
        ),
    ),
    "shell": (
        "Run shell commands on the user's machine, in order.",
        _object("commands", commands=_TEXTS, timeout_ms=_WHOLE, max_output_length=_WHOLE),
    ),
    "apply_patch": (
        "Create, update or delete one file. To create it, diff is its text with + before each line. To update it, diff "
        "is hunks with no line numbers: a line @@, then lines that begin with a space (context), - (removed) or + "
        "(added). To delete it, give no diff.",
        _object("type path", type=_one_of("create_file update_file delete_file"), path=_TEXT, diff=_TEXT),
    ),
    "bash": (
        "Run a command in a bash session that lasts between calls, or restart that session.",
        _object("", command=_TEXT, restart={"type": "boolean"}),
    ),
    "str_replace_editor": (
        f"View and edit files. {_EDITING} insert puts new_str after the line insert_line. undo_edit reverts an edit.",
        _object(
            "command path", command=_one_of("view create str_replace insert undo_edit"), **_EDITS, insert_line=_WHOLE
        ),
    ),
    "text_editor": (
        f"View and edit files. {_EDITING} insert puts insert_text after the line insert_line.",
        _object(
            "command path",
            command=_one_of("view create str_replace insert"),
            **_EDITS,
            insert_line=_WHOLE,
            insert_text=_TEXT,
        ),
    ),
    "memory": (
        f"Keep notes between conversations, in files under /memories. Look there before a task. {_EDITING} insert puts "
        "insert_text after the line insert_line. delete removes path. rename moves old_path to new_path.",
        _object(
            "command",
            command=_one_of("view create str_replace insert delete rename"),
            **_EDITS,
            insert_line=_WHOLE,
            insert_text=_TEXT,
            old_path=_TEXT,
            new_path=_TEXT,
        ),
    ),
    "wait": ("Wait until a call that is still running has a result.", _object("", timeout_seconds=_WHOLE)),
}


def described(*paragraphs: str | None) -> str | None:
    return "\n".join(filter(None, paragraphs)) or None


def custom_tool(name: str, description: str | None, grammar: Any) -> Tool:
    """A custom tool takes free text. The model sees a function of one string."""
    rule = f"The input must follow this grammar:\n{grammar}" if grammar else None
    return declare(name, described(description, rule), _object("input", input=_TEXT))


def custom_input(arguments: str) -> str:
    """The text of a custom tool's call. If the model wrote one parameter, its name does not matter."""
    given = read_arguments(arguments)
    value = given.get("input", given if len(given) > 1 else next(iter(given.values()), ""))
    return value if isinstance(value, str) else to_json(value)


def fits(value: Any, schema: Json) -> bool:
    """Whether `value` follows one of the schemas in `BUILT_IN`."""
    match schema["type"]:
        case "object" if isinstance(value, dict):
            parts = {key: schema.get("properties", {}).get(key, schema.get("additionalProperties")) for key in value}
            is_whole = all(key in value for key in schema.get("required", ()))
            return is_whole and all(part and fits(value[key], part) for key, part in parts.items())
        case "array" if isinstance(value, list):
            return all(fits(item, schema["items"]) for item in value)
        case "string":
            return isinstance(value, str) and value in schema.get("enum", (value,))
    return (schema["type"], type(value)) in (("integer", int), ("boolean", bool))


def check_callers(name: str, callers: list[str]) -> None:
    if callers and "direct" not in callers:
        raise ApiError(
            400,
            f"The tool {name!r:.80} may be called only from code, which this server does not run. "
            "Add direct to its allowed_callers.",
            param="tools",
        )


def refuse_tool(kind: str) -> NoReturn:
    raise ApiError(
        400,
        f"A tool of type {kind!r:.60} is not supported. Declare it as a function, with a schema.",
        "unsupported_tool",
        "tools",
    )
