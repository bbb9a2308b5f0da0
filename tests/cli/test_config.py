"""Options from a TOML file."""

from pathlib import Path

import pytest

from strata.cli.parser import parse_arguments
from strata.errors import StrataError

SHARED = """
model = "shared.gguf"
max-context = 8192
kv = "f32"
remote-stage = ["a:1", "b:2"]

[worker]
port = 7000
max-context = 16384

[run]
json = true
ignore-eos = false
temp = 0.5
prompt = "-- hello, world"
"""


@pytest.fixture
def parse(tmp_path):
    def parse(text, command, *words):
        path = tmp_path / "strata.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return parse_arguments([command, *words, "--config", str(path)])

    return parse


def without_config(arguments):
    return vars(arguments) | {"config": None}


def test_a_file_gives_what_the_same_flags_give(parse):
    shared = ["shared.gguf", "--kv", "f32"]
    worker = parse_arguments(["worker", *shared, "--port", "7000", "--max-context", "16384"])
    assert without_config(parse(SHARED, "worker")) == vars(worker)
    own = ["--max-context", "8192", "--remote-stage", "a:1,b:2", "--json", "--temp", "0.5", "--prompt=-- hello, world"]
    assert without_config(parse(SHARED, "run")) == vars(parse_arguments(["run", *shared, *own]))


def test_flags_win_even_where_they_repeat_a_default(parse):
    arguments = parse(SHARED, "run", "other.gguf", "--max-context", "4096", "--temp", "0", "--prompt-ids", "ids.json")
    assert (arguments.model, arguments.max_context, arguments.temperature) == ("other.gguf", 4096, 0)
    assert (arguments.prompt, arguments.prompt_ids, arguments.kv_type) == (None, Path("ids.json"), "f32")


def test_a_later_operand_may_come_from_the_file(parse):
    arguments = parse('texts = ["a.txt", "b, c.txt"]', "logpos", "model.gguf")
    assert (arguments.model, arguments.texts) == ("model.gguf", [Path("a.txt"), Path("b, c.txt")])


def test_a_file_saved_on_windows_is_the_same_file(parse):
    assert parse(SHARED.replace("\n", "\r\n").encode("utf-8-sig"), "run") == parse(SHARED, "run")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_context = 1", "no command has the option 'max_context'. Did you mean 'max-context'"),
        ("[run]\nstage-begin = 1", r"\[run\] has no option 'stage-begin'"),
        ("[wroker]", "no command for the table 'wroker'. Did you mean 'worker'"),
        ("config = 'other.toml'", "no command has the option 'config'"),
        ("port = 70000", "strata.toml: argument --port.*'70000' is not a whole number"),
        ("kv = 'f64'", "strata.toml: argument --kv: invalid choice: 'f64'"),
        ("host = true", "host must be a string, a number"),
        ("host = 2026-01-01", "host must be a string, a number"),
        ("port = 1\nport = 2\n", r"not valid TOML.*line 2"),
        ("port = 1", "neither the command line nor .*strata.toml gives MODEL"),
        ("port = 1".encode("utf-16"), "is not UTF-8 text"),
    ],
)
def test_a_mistake_is_named(parse, text, message):
    with pytest.raises(StrataError, match=message):
        parse(text, "worker")


def test_a_switch_takes_only_true_or_false(parse):
    with pytest.raises(StrataError, match="json must be true or false"):
        parse("json = 'no'", "run")
