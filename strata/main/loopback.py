"""Workers that the main process starts on its own machine, and that never outlive it."""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import closing

from strata.errors import StrataError
from strata.progress import Mirror, Progress

log = logging.getLogger(__name__)

_EXIT_TIMEOUT_S = 3.0


class LoopbackWorkers:
    """One worker for each half-open layer range, all started at once. Use it in a `with` block, or call `close`.

    `arguments` go to every worker. Each watches a pipe from this process, and so ends even if this one is killed.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        ranges: Sequence[tuple[int, int]],
        arguments: Sequence[str] = (),
        module: str = "strata",
    ) -> None:
        self._ranges = list(ranges)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._readers: list[threading.Thread] = []
        self._reports: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        self._addresses: dict[int, str] = {}
        model = os.fspath(model)
        if model.startswith("-"):
            model = os.path.join(os.curdir, model)
        try:
            for begin, end in ranges:
                stage = ["--stage-begin", str(begin), "--stage-end", str(end)]
                link = ["--host", "127.0.0.1", "--port", "0", "--owned"]
                self._start(["-m", module, "worker", model, *stage, *link, *arguments])
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "LoopbackWorkers":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def addresses(self) -> list[str]:
        """Wait until every worker has loaded its layers. The first one to fail stops them all, and raises its error."""
        try:
            while len(self._addresses) < len(self._processes):
                index, line = self._reports.get()
                self._addresses[index] = self._address_in(line, index)
        except BaseException:
            self.close()
            raise
        return [self._addresses[index] for index in range(len(self._processes))]

    def close(self) -> None:
        """Stop the workers, and wait until they are gone."""
        for process in self._processes:
            assert process.stdin
            process.stdin.close()
        for process in self._processes:
            _reap(process)
        for reader in self._readers:
            reader.join(_EXIT_TIMEOUT_S)

    def _start(self, arguments: list[str]) -> None:
        process = subprocess.Popen(
            # With -P and this process's path, the worker imports the same Strata whatever the working folder holds.
            [sys.executable, "-P", *arguments],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Ctrl-C is for the main process alone. A worker that got it while importing would print a traceback.
            start_new_session=True,
        )
        self._processes.append(process)
        reader = threading.Thread(target=self._read_reports, args=(len(self._processes) - 1,), daemon=True)
        reader.start()
        self._readers.append(reader)

    def _read_reports(self, index: int) -> None:
        """Show a worker's log and progress for as long as it lives, and pass on anything else that it says."""
        stdout, (begin, end) = self._processes[index].stdout, self._ranges[index]
        assert stdout
        with stdout, closing(Mirror(f" layers [{begin}, {end})")) as mirror:
            for line in stdout:
                if line.startswith(b'{"log"'):
                    log.log(*json.loads(line)["log"])
                elif line.startswith(b'{"progress"'):
                    state = json.loads(line)["progress"]
                    mirror.show(state and Progress(*state))
                else:
                    self._reports.put((index, line))
        self._reports.put((index, b""))

    def _address_in(self, line: bytes, index: int) -> str:
        begin, end = self._ranges[index]
        worker = f"the loopback worker for layers [{begin}, {end})"
        if not line:
            status = _reap(self._processes[index])
            fate = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise StrataError(f"{worker} {fate} before it was ready. If it printed no reason, memory may have run out.")
        try:
            report = json.loads(line)
        except ValueError:
            raise StrataError(f"{worker} printed {line!r} instead of its address. Remove what prints it.") from None
        if "error" in report:
            raise StrataError(report["error"])
        return report["address"]


def _reap(process: subprocess.Popen[bytes]) -> int:
    try:
        return process.wait(_EXIT_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()
