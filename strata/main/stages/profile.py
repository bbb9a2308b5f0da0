"""Where a window's time goes: the report that STRATA_VERIFY_PROFILE asks for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from strata.main.stages.pipeline import Pipeline, Times
from strata.main.status import Totals

# Timing each kernel slows a window, so only a sample is timed that way, and it is left out of the other figures.
_WINDOWS_PER_SAMPLE = 16


class Profile:
    """Each report covers the windows since the one before."""

    def __init__(self, pipeline: Pipeline, totals: Totals) -> None:
        self._pipeline, self._totals = pipeline, totals
        self._restart()

    def is_sample_due(self) -> bool:
        """The first window is never sampled, since it meets cold caches."""
        return self._num_passes() > self._num_samples * _WINDOWS_PER_SAMPLE

    def add_sample(self, kernels: Sequence[Mapping[str, float]], seconds: float) -> None:
        self._num_samples += 1
        self._sampled_s += seconds
        for sums, times in zip(self._kernels, kernels, strict=True):
            sums.update(times)

    def report(self) -> list[str]:
        count, now, then = self._num_passes(), self._totals, self._totals_then
        if not count:
            return []
        each_ms = 1e3 / (count + self._num_samples)
        parts = [("draft", (now.draft_s - then.draft_s) * each_ms, Counter[str]())]
        pairs = zip(self._pipeline.window_totals, self._times_then, strict=True)
        for stage, kernels, (new, old) in zip(self._pipeline.stages, self._kernels, pairs, strict=True):
            layers = f"[{stage.info.begin}, {stage.info.end})"
            parts.append((f"stage {layers}", 1e3 * (new.compute_s - old.compute_s) / count, kernels))
            if stage.address:
                parts.append((f"link to {layers}", 1e3 * (new.link_s - old.link_s) / count, Counter()))
        parts.append(("head", (now.head_s - then.head_s) * each_ms, Counter()))
        in_stages_ms = sum(part_ms for _, part_ms, _ in parts[1:-1])
        total_ms = (now.decode_s - then.decode_s - self._sampled_s + self._num_samples * in_stages_ms / 1e3) * each_ms
        rest_ms = total_ms - sum(part_ms for _, part_ms, _ in parts)
        parts.append(("host" if rest_ms >= 0 else "overlap", rest_ms, Counter()))
        lines = [f"profile: {count + self._num_samples} windows, {total_ms:.3f} ms each"]
        for name, part_ms, kernels in parts:
            lines.append(f"  {name:<34}{part_ms:9.3f} ms")
            lines += [f"    {kernel:<32}{1e3 * s / self._num_samples:9.3f} ms" for kernel, s in kernels.most_common()]
        self._restart()
        return lines

    def _num_passes(self) -> int:
        return self._pipeline.window_totals[-1].batches - self._times_then[-1].batches

    def _restart(self) -> None:
        self._totals_then = replace(self._totals)
        self._times_then: list[Times] = [replace(times) for times in self._pipeline.window_totals]
        self._kernels: list[Counter[str]] = [Counter() for _ in self._pipeline.stages]
        self._num_samples, self._sampled_s = 0, 0.0
