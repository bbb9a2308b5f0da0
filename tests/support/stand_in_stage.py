"""A small exact stage in NumPy, and a worker command around it, for testing the link without a device.

The command's MODEL chooses a behaviour. A row that begins with HANG or CRASH does that to the stage.
"""

import argparse
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from strata.errors import StrataError
from strata.link.batch import Batch, ExpertTraffic, Span, StageInfo
from strata.link.offer import Offer
from strata.link.options import LinkOptions
from strata.worker.daemon.lifecycle import DaemonOptions, serve
from strata.worker.daemon.owner import watch_owner
from strata.worker.slots import Slots

ROOT = Path(__file__).parents[2]
MODEL = StageInfo(
    "stand-in", "llama", "f00d", 6, 8, 0, 6, 4096, 4, "fp16", "numpy", 8, num_checkpoints=2, cache_tokens=64
)
HANG, CRASH = -1.0, -2.0


class StandInStage:
    """Each layer mixes a row with its position and the slot's previous row, so any lost or reordered step shows."""

    def __init__(self, **changes):
        self.info = replace(MODEL, input_width=changes.get("row_width", MODEL.row_width), **changes)
        self.closed, self.traffic, self.missed = False, ExpertTraffic(3, 1, 1 << 40, 0.5), ()
        self._slots = Slots(self.info.num_slots, self.info.max_context, 16, self.info.num_checkpoints, 64)
        self._history = {}

    def run(self, batch):
        if batch.rows.size and batch.rows[0, 0] == HANG:
            print("hanging", flush=True)
            time.sleep(batch.rows[0, 1].item())
        if batch.rows.size and batch.rows[0, 0] == CRASH:
            raise RuntimeError("the device fell over")
        self._slots.apply(batch.spans, batch.forget)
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

    def wake(self):
        pass

    def run_timed(self, batch):
        return self.run(batch), {"stand_in.mix": 0.25}

    @property
    def checkpoints(self):
        return self._slots.checkpoints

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


@contextmanager
def python_process(*arguments, **variables):
    """Python in a process group of its own, with every stream piped. It is killed at the end."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | variables, text=True, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def worker_process(*arguments, model="plain", **variables):
    return python_process("-m", "tests.support.stand_in_stage", "worker", model, *map(str, arguments), **variables)


@contextmanager
def running_worker(*arguments, **settings):
    with worker_process(*arguments, **settings) as process:
        process.address = process.stdout.readline().strip()
        assert process.address, process.stderr.read()
        yield process


def suspend(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


class StandInSource:
    def __init__(self, model="plain", layers=(0, MODEL.num_layers), width=MODEL.row_width):
        self.layers, self._model, self._width = layers, model, width

    def open(self):
        pass

    def describe(self, wanted):
        return self._stage(wanted).info

    def load(self, wanted):
        if self._model.startswith("gated"):
            print("loading", flush=True)
            sys.stdin.readline()
        if self._model == "endless":
            time.sleep(600)
        if self._model == "fatal":
            os._exit(7)
        if self._model.endswith("broken"):
            raise StrataError(f"{self._model} is not a model.")
        return self._stage(wanted)

    def offer(self, held_bytes, is_timed):
        speed, options = {"read_bytes_per_s": 2.5}, {"kv_type": "fp16", "prefill": 7}
        return Offer("numpy", "here", 1000, self.layers, speed, options, "nvidia-pascal")

    def _stage(self, wanted):
        begin, end = self.layers or (wanted.begin, wanted.end)
        return StandInStage(begin=begin, end=end, row_width=self._width)


def _main():
    parser = argparse.ArgumentParser()
    parser.add_argument("command")
    parser.add_argument("model")
    parser.add_argument("--stage-begin", type=int, default=0)
    parser.add_argument("--stage-end", type=int, default=MODEL.num_layers)
    parser.add_argument("--open", action="store_true")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--health-port", type=int)
    parser.add_argument("--drain", type=float, default=0)
    parser.add_argument("--owned", action="store_true")
    parser.add_argument("--width", type=int, default=MODEL.row_width)
    parser.add_argument("--silence", type=float)
    parser.add_argument("--batch-limit", type=float, default=600)
    parser.add_argument("--tls", type=Path)
    flags = parser.parse_args()
    owner = watch_owner() if flags.owned else None
    logging.basicConfig(format="%(message)s")
    on_ready = owner.report_address if owner else lambda address: print(address, flush=True)
    source = StandInSource(flags.model, None if flags.open else (flags.stage_begin, flags.stage_end), flags.width)
    link = LinkOptions(tls_folder=flags.tls, silence_s=flags.silence, batch_s=flags.batch_limit, batch_s_per_row=0)
    link = replace(link, is_owned=flags.owned)
    try:
        serve(source, DaemonOptions(flags.host, flags.port, flags.health_port, drain_s=flags.drain), link, on_ready)
    except StrataError as error:
        if owner:
            owner.report_error(error)
        else:
            print(error, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    _main()
