import io
import json
import sys
import time

import pytest

from strata import progress
from strata.progress import Mirror, Progress, forward_bars, progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def terminal(monkeypatch):
    """Called in the test itself, since pytest puts its own stderr back after the fixtures."""

    def attach():
        monkeypatch.setattr(sys, "stderr", Terminal())
        return sys.stderr

    return attach


def test_a_forwarded_bar_is_drawn_and_erased_by_its_mirror_alone(terminal, monkeypatch):
    screen, sent = terminal(), []
    with monkeypatch.context() as worker:
        worker.setattr(progress, "_new_bar", None)
        forward_bars(lambda state: sent.append(json.loads(json.dumps(state))))
        with progress_bar("compile", 4, "kernel") as bar:
            time.sleep(0.3)
            bar.update(3)
    assert sent == [["compile", 4, "kernel", 3], None] and not screen.getvalue()

    mirror = Mirror(" layers [0, 2)")
    mirror.show(Progress(*sent[0]))
    assert "compile layers [0, 2)" in screen.getvalue() and "3/4" in screen.getvalue()
    mirror.show(None)
    assert screen.getvalue().rstrip("\r").rpartition("\r")[2].isspace()


def test_the_last_bar_to_go_leaves_the_cursor_at_the_start_of_the_line(terminal):
    screen = terminal()
    upper, lower = (progress_bar(label, 1, "B", delay_s=0) for label in ("upper", "lower"))
    upper.close()
    lower.close()
    assert screen.getvalue().endswith("\r")
