import json
import random
from dataclasses import replace

import pytest

from strata.main.api.parser import Expected, ReplyParser
from strata.main.api.query import Tool, declare
from strata.main.api.reply import Arguments, CallEnd, CallStart, Text, Thought
from tests.scripted_server import WRITE, json_call, xml_call

TOOLS = Expected(tools=[Tool(WRITE), declare("ping", None, None)])
THINKING = replace(TOOLS, thinking="open")
CALL, JSON_CALL = xml_call(path="a"), json_call(path="a")
WRITE_A, PING = ("write", {"path": "a"}), ("ping", {})


def parse(expected, parts, is_cut=False):
    """(thought, text, calls, stop string). A call that has no end is left as its text."""
    parser, thought, text, calls = ReplyParser(expected), "", "", []
    pieces = [piece for part in parts for piece in parser.push(part)] + parser.finish(is_cut)
    for piece in pieces:
        match piece:
            case Thought():
                thought += piece.text
            case Text():
                text += piece.text
            case CallStart():
                calls.append((piece.name, ""))
            case Arguments():
                calls[-1] = (calls[-1][0], calls[-1][1] + piece.text)
            case CallEnd():
                calls[-1] = (calls[-1][0], json.loads(calls[-1][1]))
    return thought, text, calls, parser.stop_string


def however_cut(expected, text, is_cut=False):
    whole = parse(expected, [text], is_cut)
    assert parse(expected, text, is_cut) == whole
    for offset in range(len(text)):
        assert parse(expected, [text[:offset], text[offset:]], is_cut) == whole, offset
    return whole


@pytest.mark.parametrize(
    ("thinking", "output", "thought", "text"),
    [
        ("open", "Hm.\n\nYes.\n</think>\n\n  Done.\n", "Hm.\n\nYes.", "  Done.\n"),
        ("open", "never closed </thin", "never closed </thin", ""),
        ("open", "a</think>b</think><think>c", "a", "b</think><think>c"),
        ("optional", "\n<think>\nHm.\n</think>\n\nDone.", "Hm.", "Done."),
        ("optional", " <thin>k", "", " <thin>k"),
        ("optional", "Use <think> tags", "", "Use <think> tags"),
        ("never", "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_thinking(thinking, output, thought, text):
    assert however_cut(Expected(thinking), output) == (thought, text, [], None)


@pytest.mark.parametrize(
    ("output", "text", "calls"),
    [
        (f"First this.\n\n{CALL}\n{xml_call('ping')}\n", "First this.", [WRITE_A, PING]),
        (f"{JSON_CALL}\n{json_call('ping')}\nand so on", "and so on", [WRITE_A, PING]),
        (f"{CALL}\n{CALL}", "", [WRITE_A, WRITE_A]),
        (CALL.removeprefix("<tool_call>\n"), "", [WRITE_A]),
        (CALL.removesuffix("\n</tool_call>"), "", [WRITE_A]),
        (CALL.replace("</function>\n", ""), "", [WRITE_A]),
        (CALL.replace("</parameter>\n", ""), "", [WRITE_A]),
        (CALL.replace("\n", ""), "", [WRITE_A]),
        (CALL.replace("=write", '="write"'), "", [WRITE_A]),
        (xml_call(path="a", lines=2).replace("</parameter>\n", "", 1), "", [("write", {"path": "a", "lines": 2})]),
        (JSON_CALL.replace("}}", "}"), "", [WRITE_A]),
        (JSON_CALL.replace("}}", "}}}"), "", [WRITE_A]),
        (JSON_CALL.removesuffix("</tool_call>"), "", [WRITE_A]),
        (JSON_CALL.replace("arguments", "parameters"), "", [WRITE_A]),
        ('<tool_call>{"arguments": "{\\"path\\": \\"a\\"}", "name": "write"}</tool_call>', "", [WRITE_A]),
        (json_call(path="x</tool_call>y"), "", [("write", {"path": "x</tool_call>y"})]),
        (f"<tool_call> opens one:\n{CALL}", "<tool_call> opens one:", [WRITE_A]),
    ],
)
def test_calls_and_their_common_faults(output, text, calls):
    assert however_cut(TOOLS, output) == ("", text, calls, None)


@pytest.mark.parametrize(
    "output",
    [
        xml_call("erase", path="a"),
        json_call("erase"),
        "<tool_call>{not json}</tool_call> ",
        '<tool_call>{"name": ["write"]}</tool_call>',
        '<tool_call>{"name": "write", "arguments": {"lines": NaN}}</tool_call>',
        '<tool_call>{"name": "write", "arguments": {"path": "\\ud800"}}</tool_call>',
        "a <tool",
    ],
)
def test_what_is_no_call_of_a_declared_tool_stays_text(output):
    assert however_cut(TOOLS, output) == ("", output, [], None)


def test_without_tools_nothing_is_a_call():
    assert however_cut(Expected(), CALL) == ("", CALL, [], None)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        *(
            ("path", text, text)
            for text in ("02134", "true", "5", "null", '"a"', "", "\n    if x:\n\t\ty\n", 'é "😀" \\n', "{}")
        ),
        ("path", "a</parameter>b\n</parameter>\nc\n</function>\n<parameter=z>", None),
        ("lines", " 12 ", 12),
        ("lines", "12.0", 12),
        *(("lines", text, text) for text in ("twelve", "02134", "1.5", "NaN", "1e999", "true", "")),
        ("force", "false", False),
        ("force", "True", True),
        ("tags", '["a", "é"]', ["a", "é"]),
        ("tags", "['a']", ["a"]),
        ("tags", "[1,", "[1,"),
        ("note", "true", "true"),
        ("unknown", "7", 7),
        ("unknown", "007", "007"),
    ],
)
def test_an_argument_takes_the_type_of_its_parameter_or_keeps_its_text(key, written, value):
    _, _, [(_, arguments)], _ = however_cut(TOOLS, xml_call(**{key: written}))
    expected = written if value is None else value
    assert arguments == {key: expected} and type(arguments[key]) is type(expected)


def test_types_are_found_through_references_and_choices():
    properties = {"zip": {"$ref": "#/$defs/zip"}, "level": {"enum": [1, 2]}, "loop": {"$ref": "#/properties/loop"}}
    properties |= {"maybe": {"type": ["integer", "null"]}}
    tool = declare("f", None, {"properties": properties, "$defs": {"zip": {"type": "string"}}})
    calls = parse(Expected(tools=[tool]), xml_call("f", zip=2134, level=2, loop=3, maybe="null"))[2]
    assert calls == [("f", {"zip": "2134", "level": 2, "loop": 3, "maybe": None})]


def test_the_json_form_is_typed_too():
    calls = parse(TOOLS, json_call(path=2134, lines="3", force="maybe"))[2]
    assert calls == [("write", {"path": "2134", "lines": 3, "force": "maybe"})]


def test_a_long_string_is_passed_on_as_it_is_written():
    pieces = ReplyParser(TOOLS).push("<tool_call>\n<function=write>\n<parameter=path>\nso far")
    assert pieces[0] == CallStart("write") and "".join(piece.text for piece in pieces[1:]) == '{"path": "so far'


@pytest.mark.parametrize(
    ("output", "thought", "text", "calls"),
    [
        (f"Hm.\n{CALL}", "Hm.", "", [WRITE_A]),
        (f"Hm.\n{JSON_CALL}\n</think>\n\nDone.", "Hm.", "Done.", [WRITE_A]),
        (f"Hm.\n{CALL}\n</think>\n\n{CALL}\n{xml_call('ping')}", "Hm.", "", [WRITE_A, PING]),
        (f"Use <tool_call><function=ping> now.</think>{CALL}", "Use <tool_call><function=ping> now.", "", [WRITE_A]),
    ],
)
def test_a_call_made_while_thinking_counts_once(output, thought, text, calls):
    assert however_cut(THINKING, output) == (thought, text, calls, None)


def test_a_reply_ends_with_its_one_call_or_with_a_forced_call_s_repeat():
    ping = xml_call("ping")
    assert however_cut(replace(TOOLS, is_single=True), f"{CALL}\n{ping} more")[1:3] == ("", [WRITE_A])
    forced = replace(TOOLS, is_forced=True)
    assert however_cut(forced, f"{CALL}\n{ping}\n{CALL}\n{xml_call(path='b')}")[1:3] == ("", [WRITE_A, PING])


def test_a_call_cut_by_the_limit_is_never_passed_off_as_whole():
    for call in (xml_call(path="abc", lines=12), json_call(path="abc", lines=12)):
        for length in range(len("<tool_call>"), len(call)):
            _, text, calls, _ = parse(TOOLS, call[:length], is_cut=True)
            assert text == "", length
            assert all(isinstance(args, str) or args == {"path": "abc", "lines": 12} for _, args in calls), length


@pytest.mark.parametrize(
    ("stops", "output", "text", "found"),
    [
        (["END"], "an EN or END more", "an EN or ", "END"),
        (["abcd", "bc"], "xabcd", "xa", "bc"),
        (["aab"], "aaab", "a", "aab"),
        (["END", ""], "nearly EN", "nearly EN", None),
        (["\n\n"], "one\n\ntwo", "one", "\n\n"),
    ],
)
def test_stop_strings(stops, output, text, found):
    for expected in (Expected(), TOOLS):
        assert however_cut(replace(expected, stop_strings=stops), output) == ("", text, [], found)


def test_stop_strings_spare_thinking_and_arguments():
    expected = replace(THINKING, stop_strings=["a"])
    assert however_cut(expected, f"ha</think>{CALL} bad {CALL}") == ("ha", "b", [WRITE_A], "a")


def test_any_jumble_of_tags_reads_the_same_however_it_is_cut():
    atoms = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=write>", "</function>", "</parameter>"]
    atoms += ["<parameter=path>", "<parameter=lines>", "<parameter=", "\n", "\n", " ", "1", "<", "é", "STOP", "ST"]
    atoms += ['{"name": "ping"}', '{"name": "', CALL]
    draw = random.Random(0)
    for _ in range(3000):
        flags = {name: draw.random() < 0.2 for name in ("is_single", "is_forced", "is_constrained")}
        expected = replace(TOOLS, thinking=draw.choice(["open", "optional", "never"]), stop_strings=["STOP"], **flags)
        text, is_cut = "".join(draw.choices(atoms, k=draw.randint(1, 14))), draw.random() < 0.5
        assert parse(expected, text, is_cut) == parse(expected, [text], is_cut), (text, expected, is_cut)
