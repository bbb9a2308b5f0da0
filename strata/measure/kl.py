"""How far one log-probability dump is from another."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from strata.errors import StrataError
from strata.measure.dump import DumpRow, read_dump

# Cells have six decimals, so what they leave over is known to about this much, and may come out as zero or less.
_LEAST_REST = 1e-6


@dataclass(frozen=True)
class Comparison:
    """Figures over the `positions` that both dumps have. KL is in nats, and `argmax_agreement` is a fraction."""

    positions: int
    mean_kl: float
    median_kl: float
    p99_kl: float
    max_kl: float
    argmax_agreement: float
    baseline_perplexity: float
    run_perplexity: float
    num_baseline_only: int
    num_run_only: int

    def report(self) -> str:
        positions = str(self.positions)
        if self.num_baseline_only or self.num_run_only:
            positions += (
                f" (left out: {self.num_baseline_only} only in the baseline, {self.num_run_only} only in the run)"
            )
        lines = {
            "positions": positions,
            "mean KL": f"{self.mean_kl:.6g}",
            "median KL": f"{self.median_kl:.6g}",
            "p99 KL": f"{self.p99_kl:.6g}",
            "max KL": f"{self.max_kl:.6g}",
            "argmax agreement": f"{self.argmax_agreement:.2%}",
            "baseline perplexity": f"{self.baseline_perplexity:.4f}",
            "run perplexity": f"{self.run_perplexity:.4f}",
        }
        return "\n".join(f"{label:<21}{value}" for label, value in lines.items())


def _with_rest(logprobs: np.ndarray) -> np.ndarray:
    return np.append(logprobs, np.log(max(1 - np.exp(logprobs).sum(), _LEAST_REST)))


def _divergence(baseline_logprobs: np.ndarray, run_logprobs: np.ndarray) -> float:
    log_p, log_q = _with_rest(baseline_logprobs), _with_rest(run_logprobs)
    p, q = np.exp(log_p), np.exp(log_q)
    # The terms q - p add up to zero for exact inputs. For rounded ones they cancel the error of first order.
    return max(0.0, float(np.sum(p * (log_p - log_q) + (q - p))))


def _row_kl(baseline: Path, expected: DumpRow, dump: Path, row: DumpRow) -> float:
    here, there = f"{dump}, line {row.line_number}", f"{baseline}, line {expected.line_number}"
    if row.target != expected.target:
        raise StrataError(
            f"{here} has the target {row.target}, but {there} has {expected.target}; "
            "make both dumps from the same texts, in the same order, with the same tokenizer"
        )
    if not expected.top:
        raise StrataError(f"{there} lists no top ids; make the baseline again with `--top-k 20`")
    known = row.top | row.scored
    for token in expected.top:
        if token not in known:
            raise StrataError(
                f"{here} does not score id {token}, which the baseline lists; "
                f"run `strata logpos` again with `--ids {baseline}`"
            )
        if np.isnan(known[token]):
            raise StrataError(f"{here}: the baseline's id {token} is outside the run's vocabulary; use the same model")
    return _divergence(np.array(list(expected.top.values())), np.array([known[token] for token in expected.top]))


def _perplexity(rows: list[DumpRow]) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(-np.mean([row.target_logprob for row in rows])))


def kl(baseline: Path, dump: Path) -> Comparison:
    """KL(baseline, run) at each shared position, over the baseline's top ids and one bucket for all other tokens."""
    baseline_rows, run_rows = read_dump(baseline, as_baseline=True), read_dump(dump)
    pairs = [(expected, run_rows[place]) for place, expected in baseline_rows.items() if place in run_rows]
    if not pairs:
        raise StrataError(
            f"{baseline} and {dump} have no position in common; make both from the same texts with the same --split-at"
        )
    divergences = [_row_kl(baseline, expected, dump, row) for expected, row in pairs]
    return Comparison(
        positions=len(pairs),
        mean_kl=float(np.mean(divergences)),
        median_kl=float(np.median(divergences)),
        p99_kl=float(np.percentile(divergences, 99)),
        max_kl=max(divergences),
        argmax_agreement=sum(expected.argmax == row.argmax for expected, row in pairs) / len(pairs),
        baseline_perplexity=_perplexity([expected for expected, _ in pairs]),
        run_perplexity=_perplexity([row for _, row in pairs]),
        num_baseline_only=len(baseline_rows) - len(pairs),
        num_run_only=len(run_rows) - len(pairs),
    )
