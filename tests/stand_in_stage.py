"""A small exact stage in NumPy, and a worker command around it, for testing the link without a device.

The command's MODEL chooses a behaviour. A row that begins with HANG or CRASH does that to the stage.
"""

import argparse
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from strata.errors import StrataError
from strata.link.batch import Batch, Span, StageInfo
from strata.worker.daemon import serve
from strata.worker.owner import watch_owner
from strata.worker.slots import Slots

ROOT = Path(__file__).parent.parent
MODEL = StageInfo("stand-in", "llama", "f00d", 6, 8, 0, 6, 4096, 4, "fp16", "numpy", 8)
HANG, CRASH = -1.0, -2.0


class StandInStage:
    """Each layer mixes a row with its position and the slot's previous row, so any lost or reordered step shows."""

    def __init__(self, **changes):
        self.info = replace(MODEL, input_width=changes.get("row_width", MODEL.row_width), **changes)
        self.closed = False
        self._slots = Slots(self.info.num_slots, self.info.max_context, 16)
        self._history = {}

    def run(self, batch):
        if batch.rows.size and batch.rows[0, 0] == HANG:
            print("hanging", flush=True)
            time.sleep(batch.rows[0, 1].item())
        if batch.rows.size and batch.rows[0, 0] == CRASH:
            raise RuntimeError("the device fell over")
        self._slots.apply(batch.spans)
        rows = batch.rows.copy()
        returned = [rows[:0]]
        start = 0
        for span in batch.spans:
            for position, row in enumerate(rows[start : start + span.num_rows], span.position):
                for layer in range(self.info.begin, self.info.end):
                    self._history[span.slot, layer, position] = row[0]
                    row[:] = row * 0.5 + (self._history.get((span.slot, layer, position - 1), 0) + layer) * 0.25
            start += span.num_rows
            returned.append(rows[start - span.num_returned : start])
        return np.concatenate(returned)

    def digests(self, slot):
        return [
            f"{layer} {slot} {self._slots.length(slot)}".encode() for layer in range(self.info.begin, self.info.end)
        ]

    def close(self):
        self.closed = True


def batch_of(*spans, width=MODEL.row_width, seed=0):
    num_rows = sum(span.num_rows for span in spans)
    return Batch(spans, np.random.default_rng(seed).random((num_rows, width), np.float32))


def chunk(position, num_rows, slot=0):
    return batch_of(Span(slot, position, num_rows, num_rows, min(num_rows, 1)), seed=position)


def hanging(seconds):
    batch = chunk(0, 1)
    batch.rows[0, :2] = HANG, seconds
    return batch


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def python_process(*arguments):
    """Python in a process group of its own, with every stream piped. It is killed at the end."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, text=True, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def worker_process(*arguments, model="plain"):
    return python_process("-m", "tests.stand_in_stage", "worker", model, *map(str, arguments))


@contextmanager
def running_worker(*arguments):
    with worker_process(*arguments) as process:
        process.address = process.stdout.readline().strip()
        assert process.address, process.stderr.read()
        yield process


def suspend(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def _load(options):
    if options.model.startswith("gated"):
        print("loading", flush=True)
        sys.stdin.readline()
    if options.model == "endless":
        time.sleep(600)
    if options.model == "fatal":
        os._exit(7)
    if options.model.endswith("broken"):
        raise StrataError(f"{options.model} is not a model.")
    return StandInStage(begin=options.stage_begin, end=options.stage_end, row_width=options.width)


def _main():
    parser = argparse.ArgumentParser()
    parser.add_argument("command")
    parser.add_argument("model")
    parser.add_argument("--stage-begin", type=int, default=0)
    parser.add_argument("--stage-end", type=int, default=MODEL.num_layers)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--owned", action="store_true")
    parser.add_argument("--width", type=int, default=MODEL.row_width)
    parser.add_argument("--silence", type=float)
    options = parser.parse_args()
    owner = watch_owner() if options.owned else None
    logging.basicConfig(format="%(message)s")
    on_ready = owner.report_address if owner else lambda address: print(address, flush=True)
    try:
        serve(lambda: _load(options), options.host, options.port, on_ready, options.silence)
    except StrataError as error:
        if owner:
            owner.report_error(error)
        else:
            print(error, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    _main()
