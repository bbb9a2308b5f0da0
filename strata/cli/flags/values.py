"""Kinds of value that several flags take."""

import argparse
from collections.abc import Callable
from typing import Any

MODEL_HELP = "a GGUF file (any shard), a Hugging Face name or folder, or synth:NAME"
# Positions are exact in float32 up to here.
MAX_CONTEXT = 2**24


def whole(least: int, greatest: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if least <= int(text) <= greatest:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a whole number from {least} to {greatest}")

    return parse


def list_of(parse: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    return lambda text: tuple(parse(item.strip()) for item in text.split(","))


def shape(text: str) -> tuple[int, int]:
    rows, _, length = text.partition("x")
    return whole(1, 2**21)(rows), whole(1, 2**18)(length)
