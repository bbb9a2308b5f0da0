"""Figures as a page and a plot that can be sent to someone."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

from strata.measure.suite import Figure

PLOT = "speed.svg"
_MET, _MISSED = "#2a7f62", "#c8553d"


def is_met(figure: Figure) -> bool:
    return _of_aim(figure, median(figure.values)) >= 1


def table(figures: Sequence[Figure]) -> list[str]:
    lines = ["| Work | Median | Range | Aim | |", "|---|---:|---:|---:|---|"]
    for figure in figures:
        middle, low, high = (_rounded(pick(figure.values)) for pick in (median, min, max))
        aim = f"{'at most ' * figure.is_cost}{figure.aim:,g}" if figure.aim else ""
        verdict = "" if not figure.aim else "met" if is_met(figure) else "**missed**"
        lines.append(f"| {figure.name} | {f'{middle} {figure.unit}'.strip()} | {low}-{high} | {aim} | {verdict} |")
    return lines


def plot(figures: Sequence[Figure], title: str, path: Path) -> None:
    """Each figure that has an aim, as a share of it, with its range."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure as Canvas

    aimed = [figure for figure in reversed(figures) if figure.aim]
    canvas = Canvas((9, 1.2 + 0.22 * len(aimed)), layout="constrained")
    axes = canvas.subplots()
    for index, figure in enumerate(aimed):
        shares = [100 * _of_aim(figure, value) for value in figure.values]
        axes.barh(index, median(shares), color=_MET if is_met(figure) else _MISSED)
        axes.hlines(index, min(shares), max(shares), color="black")
    axes.axvline(100, color="black", linestyle=":")
    axes.set_yticks(range(len(aimed)), [figure.name for figure in aimed], fontsize=8)
    axes.set_xlabel("% of the aim (longer is better)")
    axes.set_title(title, parse_math=False)
    axes.margins(y=0.01)
    with rc_context({"svg.fonttype": "none"}):
        canvas.savefig(path)


def _of_aim(figure: Figure, value: float) -> float:
    assert figure.aim
    return figure.aim / value if figure.is_cost else value / figure.aim


def _rounded(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"
