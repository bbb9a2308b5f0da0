"""`--config FILE`: options from a TOML file, whose keys are the flags' long names.

A key at the top serves every command that has the flag, and one in a command's table serves that command alone.
Values go through the command's own parser, so they are checked exactly as flags are.
"""

import argparse
import difflib
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from strata.cli.inputs import read_text
from strata.errors import StrataError, printable


def read_config(path: Path, commands: Mapping[str, argparse.ArgumentParser], command: str) -> dict[str, Any]:
    """The file's settings for `command`. A key that no command would take is an error, in any part of the file."""
    try:
        document = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StrataError(f"{path} is not valid TOML: {printable(str(error))}. Correct it.") from None
    keys = {name: _actions(parser).keys() for name, parser in commands.items()}
    tables = {name: table for name, table in document.items() if isinstance(table, dict)}
    shared = {key: value for key, value in document.items() if key not in tables}
    _check_known(path, shared, set().union(*keys.values()), "no command has the option")
    _check_known(path, tables, commands, "there is no command for the table")
    for name, table in tables.items():
        _check_known(path, table, keys[name], f"[{name}] has no option")
    return {key: value for key, value in shared.items() if key in keys[command]} | tables.get(command, {})


def parse_with_config(
    parser: argparse.ArgumentParser, words: list[str], settings: Mapping[str, Any], path: Path
) -> argparse.Namespace:
    """Parse a command's `words`, and take from `settings` whatever they leave out. This changes `parser`."""
    actions = _actions(parser)
    required = [action for action in parser._actions if action.required]
    for action in required:
        _make_optional(action)
    for key in settings:
        # None then tells an absent flag from one that repeats its default.
        actions[key].default = None
    try:
        from_file = parser.parse_args(list(_words(settings, actions)))
    except StrataError as error:
        raise StrataError(f"{path}: {printable(str(error))}") from None

    arguments = parser.parse_args(words)
    overridden = {
        action
        for group in parser._mutually_exclusive_groups
        if any(getattr(arguments, action.dest) != action.default for action in group._group_actions)
        for action in group._group_actions
    }
    for key, value in settings.items():
        action = actions[key]
        if action not in overridden and getattr(arguments, action.dest) in (None, []):
            found = getattr(from_file, action.dest)
            setattr(arguments, action.dest, _switched_off(action) if value is False else found)
    for action in required:
        if getattr(arguments, action.dest) in (None, []):
            name = action.option_strings[-1] if action.option_strings else action.metavar
            parser.error(f"neither the command line nor {path} gives {name}")
    return arguments


def _actions(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """By key. An operand, such as MODEL, goes by its name in lower case."""
    actions: dict[str, argparse.Action] = {}
    for action in parser._actions:
        if action.dest not in ("help", "config") and action.help != argparse.SUPPRESS:
            keys = [flag[2:] for flag in action.option_strings if flag.startswith("--")]
            actions |= dict.fromkeys(keys if action.option_strings else [action.dest], action)
    return actions


def _check_known(path: Path, given: Collection[str], known: Collection[str], complaint: str) -> None:
    for key in given:
        if key not in known:
            alike = difflib.get_close_matches(key[:100].lower().replace("_", "-"), list(known), n=1)
            remedy = f"Did you mean {alike[0]!r}?" if alike else "Remove it; `strata COMMAND --help` lists the options."
            raise StrataError(f"{path}: {complaint} {key!r:.100}. {remedy}")


def _make_optional(action: argparse.Action) -> None:
    action.required = False
    if not action.option_strings:
        action.nargs = "?" if action.nargs is None else "*"


def _switched_off(action: argparse.Action) -> bool | None:
    """What a flag that needs no value leaves when it is absent."""
    return not action.const if isinstance(action.const, bool) and action.nargs == 0 else None


def _words(settings: Mapping[str, Any], actions: Mapping[str, argparse.Action]) -> Iterator[str]:
    operands: list[str | None] = []
    for key, action in actions.items():
        if key not in settings:
            if not action.option_strings and action.nargs == "?":
                operands.append(None)
            continue
        value = settings[key]
        is_switch = bool(action.option_strings) and action.nargs in (0, "?")
        if isinstance(value, bool) and is_switch:
            yield from [f"--{key}"] * value
        elif action.nargs == 0:
            raise StrataError(f"{key} must be true or false, without quotes.")
        elif not action.option_strings:
            operands += _texts(key, value)
        elif isinstance(action, argparse._AppendAction):
            yield from (f"--{key}={text}" for text in _texts(key, value))
        else:
            yield f"--{key}={','.join(_texts(key, value))}"
    # An operand that the file leaves out holds the place of those after it.
    while operands and operands[-1] is None:
        operands.pop()
    if operands:
        yield from ("--", *(operand or "" for operand in operands))


def _texts(key: str, value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not values or not all(type(each) in (str, int, float) and "\0" not in str(each) for each in values):
        raise StrataError(f"{key} must be a string, a number, or a list of one or more of them.")
    return [str(each) for each in values]
