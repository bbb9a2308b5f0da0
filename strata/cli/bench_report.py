"""`strata bench --report` and `--against`, which run other benchmarks, each in a process of its own."""

import json
import logging
import platform
import shlex
import subprocess
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from strata.cli.options import from_flags
from strata.device.choice import open_device
from strata.errors import StrataError
from strata.folders import cache_folder
from strata.measure import report, suite
from strata.measure.synth import SYNTH_PREFIX, synthetic_model, write_gguf
from strata.worker.stage import StageOptions

log = logging.getLogger(__name__)

_THIS_BUILD = sys.executable, "-m", "strata"
# What a synthetic Flash-Next takes for each of a layer's experts, and for all else with 64K of context.
_EXPERT_BYTES, _OTHER_BYTES = 85e6, 8.5e9


class _Failed(StrataError):
    pass


def bench_report(arguments: Namespace) -> None:
    """A measurement that fails is reported as such, and the rest go on."""
    folder: Path = arguments.report
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "report.md").touch()
    except OSError as error:
        raise StrataError(f"Cannot write to {folder}: {error.strerror}. Give --report another folder.") from None
    with closing(open_device(arguments.device)) as device:
        name, is_gpu, room = device.name, device.target.is_gpu, device.free_bytes() - _OTHER_BYTES
    num_experts = next((count for count in (512, 256, 128, 64, 32) if count * _EXPERT_BYTES < room), 16)
    figures: list[suite.Figure] = []
    results, commands = {}, []
    for measurement in suite.gpu_suite(num_experts) if is_gpu else suite.cpu_suite():
        own = [*measurement.arguments.split(), "--device", arguments.device, "-r", str(arguments.repeats)]
        with _inputs(measurement, arguments) as inputs:
            command = shlex.join(
                ["strata", "bench", *[SYNTH_PREFIX + str(measurement.model)] * bool(measurement.model), *own]
            )
            log.info("%s", command)
            try:
                results[command] = _run(_THIS_BUILD, [*inputs, *own])
                figures += measurement.figures(results[command])
            except _Failed as failure:
                command += f"  # {failure}"
        commands.append(command)
    lines = [f"# Strata on {name}", "", f"{platform.platform()}, Python {platform.python_version()}.", ""]
    lines += [
        *report.table(figures),
        "",
        f"![Each figure against its aim]({report.PLOT})",
        "",
        "```sh",
        *commands,
        "```",
    ]
    (folder / "results.json").write_text(json.dumps(results), encoding="utf-8")
    (folder / "report.md").write_text("\n".join([*lines, ""]), encoding="utf-8")
    print("\n".join(lines))
    report.plot(figures, name, folder / report.PLOT)


def bench_against(arguments: Namespace) -> None:
    """Each round starts each build anew, and the two take turns at going first."""
    own = [arguments.model] * bool(arguments.model) + [
        "--decoding",
        "lookup,mtp",
        "-r",
        "1",
        "--device",
        arguments.device,
    ]
    own += [
        "-p",
        str(arguments.prompt_tokens),
        "-n",
        str(arguments.decode_tokens),
        *from_flags(StageOptions, arguments).flags(),
    ]
    if arguments.local_workers is not None:
        own += ["--local-workers", str(arguments.local_workers)]
    if arguments.acceptance:
        own += ["--acceptance", ",".join(map(str, arguments.acceptance))]
    if arguments.mtp:
        own.append("--mtp" if arguments.mtp is True else f"--mtp={arguments.mtp}")
    builds = {"this": _THIS_BUILD, "other": (str(arguments.against.absolute()),)}
    speeds: dict[str, dict[str, list[float]]] = defaultdict(lambda: {build: [] for build in builds})
    for index in range(arguments.repeats):
        for build in sorted(builds, reverse=index % 2 == 0):
            for case, (decoded,) in _run(builds[build], own).items():
                speeds[case][build].append(decoded["tok_s"])
    if arguments.json:
        print(json.dumps(speeds))
        return
    print(f"{'tokens/s':36}{'this build':26}{'the other':26}ratio")
    for case, both in speeds.items():
        cells = [f"{median(v):.1f} ({min(v):.1f}-{max(v):.1f})" if v else "-" for v in both.values()]
        ratio = f"{median(both['this']) / median(both['other']):.2f}x" if all(both.values()) else "-"
        print(f"{case:36}{cells[0]:25} {cells[1]:25} {ratio}")


@contextmanager
def _inputs(measurement: suite.Measurement, arguments: Namespace) -> Iterator[list[str]]:
    """The arguments that name the model and the peer."""
    if not (measurement.has_peer and arguments.llama_bench):
        yield [SYNTH_PREFIX + measurement.model] if measurement.model else []
        return
    peer = [f"--llama-bench={arguments.llama_bench}"]
    peer += [f"--llama-rpc={arguments.llama_rpc}"] * ("--also-workers" in measurement.arguments)
    cache_folder("models").mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=cache_folder("models")) as folder:
        if measurement.model:
            peer.append(f"{folder}/model.gguf")
            write_gguf(synthetic_model(measurement.model), Path(peer[-1]))
        yield peer


def _run(build: Sequence[str], arguments: Sequence[str]) -> Any:
    try:
        done = subprocess.run([*build, "bench", "--json", *arguments], capture_output=True, text=True, errors="replace")
        return json.loads(done.stdout)
    except OSError as error:
        raise StrataError(f"Cannot run {build[0]}: {error.strerror}. Give the path of a build's `strata`.") from None
    except ValueError:
        last_words = done.stderr.strip().rpartition("\n")[2]
        raise _Failed(f"{build[0]} ended with status {done.returncode} and no result: {last_words!r}") from None
