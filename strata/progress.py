"""Progress bars and log lines on stderr. One process draws them all, since two would write over each other."""

import io
import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tqdm import tqdm

# Shorter work draws nothing, so loading a small table cannot erase the line of an answer.
_DELAY_S = 0.2


class Progress(NamedTuple):
    label: str
    total: float
    unit: str
    done: float


class _DrawnBar(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        super().display(msg, pos)
        # Erasing any bar but the top one would leave the cursor at the end of the line.
        print(end="\r", file=sys.stderr, flush=True)


class _ForwardedBar(tqdm):
    """Sends its state whenever it would be drawn, and None when it would be erased."""

    def __init__(self, send: Callable[[Progress | None], None], **options: Any) -> None:
        self._send = send
        super().__init__(file=io.StringIO(), **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        self._send(None if msg == "" else Progress(self.desc, self.total or 0, self.unit, self.n))


# Like the log's handlers, this belongs to the whole process.
_new_bar: Callable[..., tqdm] = partial(_DrawnBar, disable=None, dynamic_ncols=True)


def progress_bar(label: str, total: float, unit: str, done: float = 0, delay_s: float = _DELAY_S) -> tqdm:
    """A bar that is drawn on a terminal only and erased when closed. The unit "B" is scaled to MB or GB."""
    return _new_bar(
        desc=label, total=total, unit=unit, initial=done, unit_scale=unit == "B", leave=False, delay=delay_s
    )


def forward_bars(send: Callable[[Progress | None], None]) -> None:
    """From now on, leave this process's bars to a `Mirror` in another. There must be one at a time."""
    global _new_bar
    _new_bar = partial(_ForwardedBar, send)


class Mirror:
    """Draws the bars that another process forwards, with `suffix` after their labels."""

    def __init__(self, suffix: str) -> None:
        self._suffix = suffix
        self._bar: tqdm | None = None

    def show(self, progress: Progress | None) -> None:
        if progress is None:
            self.close()
        elif self._bar is None:
            label, total, unit, done = progress
            self._bar = progress_bar(label + self._suffix, total, unit, done, delay_s=0)
        else:
            self._bar.update(progress.done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class LogAboveBars(logging.Handler):
    """Writes each record to stderr, and draws any bars again below it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), sys.stderr)
        except OSError:  # A daemon goes on after its terminal has gone.
            self.handleError(record)
