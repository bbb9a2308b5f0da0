"""Fits what agents send to what a chat template takes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from strata.main.api.prompt.dialect import Dialect
from strata.main.api.query import SCHEMA_INSTRUCTIONS, Json, Message, Query, Tool, joined, to_json
from strata.main.api.reply.calls import CLOSE_CALL, OPEN_CALL
from strata.main.chat import ASIDE

# Claude Code opens its system prompt with this line, and changes it on every call.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:(?:(?:[ \t]*\w+=[^;\n]*;)+(?:[ \t]*\w+=\S*)?|[^\n]*)\s*")

_TOOL_INSTRUCTIONS = f"""You can call these tools:
<tools>
{{tools}}
</tools>
To call one, write:
{OPEN_CALL}
{{{{"name": "the tool's name", "arguments": {{{{"a parameter": "its value"}}}}}}}}
{CLOSE_CALL}
Its result comes back between <tool_response> tags."""
# Claude Code, for one, hands on the answer to a request with only a hosted search as that search's results.
_NO_TOOLS = "These tools are not available: {kinds}. If the request needs one, say so, and do not make up its results."
# About what a template adds to a turn.
_TURN_CHARACTERS = 32


def template_messages(messages: Sequence[Message], query: Query, dialect: Dialect) -> list[Json]:
    """`messages` in the form that transformers gives a template.

    Nothing is moved to an earlier place than it came in, so that a conversation's next prompt begins like its last.
    """
    messages = _with_results_in_order(messages)
    num_leading, preamble = _num_leading(messages), query.preamble
    system = [_BILLING_LINE.sub("", message.text) for message in messages[:num_leading]]
    turns = messages[num_leading:]
    if not dialect.has_tools:
        turns = [_worded(message) for message in turns]
        system += [_describe(preamble.tools)] if preamble.tools else []
    if query.left_out and not preamble.tools:
        system.append(_NO_TOOLS.format(kinds=", ".join(query.left_out)))
    if preamble.schema is not None:
        system.append(SCHEMA_INSTRUCTIONS.format(schema=to_json(preamble.schema)))
    if text := joined("\n\n", *system):
        turns.insert(0, Message("system", text))

    groups: list[list[Message]] = []
    last_role = ""
    for place, message in enumerate(turns):
        role, has_system = message.role, dialect.has_later_system if place else dialect.has_system
        if (role == "system" and not has_system) or (role == "tool" and not dialect.has_tools):
            message = replace(message, role="user", call_id="", is_aside=place > 0)
        # To join two turns is to rewrite the first, so only those that come together are joined unless the template
        # insists that users and the assistant take turns.
        is_pair = role == last_role == "tool" or (place == 1 and last_role == "system")
        if not (groups and groups[-1][0].role == message.role == "user" and (is_pair or dialect.takes_turns)):
            groups.append([])
        groups[-1].append(message)
        last_role = role
    fitted = [
        replace(group[0], text=joined("\n\n", *(m.text for m in group)), is_aside=all(m.is_aside for m in group))
        for group in groups
    ]
    return [_as_mapping(message) for message in _with_user(fitted, dialect)]


def _with_user(messages: list[Message], dialect: Dialect) -> list[Message]:
    """A history may have been trimmed to the assistant's work. An empty turn then stands in for the question."""
    start = int(bool(messages) and messages[0].role == "system")
    opens = start < len(messages) and messages[start].role == "user"
    has_question = any(message.role == "user" and not message.is_aside for message in messages)
    if opens and not has_question:
        return [*messages[:start], replace(messages[start], is_aside=False), *messages[start + 1 :]]
    if not messages or (dialect.needs_user and not has_question) or (dialect.needs_user_first and not opens):
        return [*messages[:start], Message("user"), *messages[start:]]
    return messages


def truncations(messages: Sequence[Message], step: int) -> list[Sequence[Message]]:
    """The conversation without more and more of its oldest turns. The system prompt and the last turn stay.

    Cuts are about `step` characters apart, counted from the start, so that the next request mostly takes the same one.
    """
    num_leading = _num_leading(messages)
    cuts, size, last_size, last_place = [], 0, 0, num_leading
    for place, message in enumerate(messages[num_leading:], num_leading):
        if message.role in ("user", "assistant"):
            last_place = place
            if size - last_size >= step:
                cuts.append(place)
                last_size = size
        size += _TURN_CHARACTERS + len(message.text) + len(message.reasoning)
        size += sum(len(to_json(call.arguments)) for call in message.calls)
    return [[*messages[:num_leading], *messages[cut:]] for cut in dict.fromkeys([*cuts, last_place])]


def _num_leading(messages: Sequence[Message]) -> int:
    return next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))


def template_tools(query: Query, dialect: Dialect) -> list[Json]:
    return [{"type": "function", "function": tool.declaration} for tool in query.preamble.tools if dialect.has_tools]


def _with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Templates leave out the ids of calls, so only their order pairs them with their results."""
    ordered: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        calls = ordered[-1].calls if ordered and role == "tool" else ()
        places = {call.id: place for place, call in enumerate(calls)}
        ordered += sorted(group, key=lambda message: places.get(message.call_id, len(places)))
    return ordered


def _describe(tools: Sequence[Tool]) -> str:
    return _TOOL_INSTRUCTIONS.format(tools="\n".join(to_json(tool.declaration) for tool in tools))


def _worded(message: Message) -> Message:
    """The message with its calls or its result as text, in the JSON form."""
    if message.role == "tool":
        return replace(message, text=f"<tool_response>\n{message.text}\n</tool_response>")
    calls = [to_json({"name": call.name, "arguments": call.arguments}) for call in message.calls]
    lines = [message.text, *(f"{OPEN_CALL}\n{call}\n{CLOSE_CALL}" for call in calls)]
    return replace(message, text=joined("\n", *lines), calls=())


def _as_mapping(message: Message) -> Json:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.calls
    ]
    optional: Json = {"reasoning_content": message.reasoning, "tool_calls": calls, "tool_call_id": message.call_id}
    optional |= {"name": message.name, ASIDE: message.is_aside and message.role == "user"}
    return {"role": message.role, "content": message.text} | {key: value for key, value in optional.items() if value}
