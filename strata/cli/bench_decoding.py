"""`strata bench --decoding`: windows, drafts, slots and bets against plain decoding."""

import json
import logging
from argparse import Namespace
from dataclasses import asdict
from statistics import median

from strata.cli.engine import open_engine
from strata.cli.options import from_flags, open_model
from strata.errors import StrataError
from strata.main.drafting import DraftOptions
from strata.measure import decoding_speed
from strata.measure.decoding_speed import Case, Decoded

log = logging.getLogger(__name__)


def bench_decoding(arguments: Namespace) -> None:
    sizes = arguments.prompt_tokens, arguments.decode_tokens
    if (needed := decoding_speed.context_needed(*sizes)) > arguments.max_context:
        raise StrataError(f"The benchmark needs a context of {needed}. Raise --max-context.")
    with open_engine(arguments, open_model(arguments.model)) as engine:
        drafting = from_flags(DraftOptions, arguments)
        cases, left_out = decoding_speed.cases(engine, drafting, arguments.decoding, arguments.acceptance)
        for reason in left_out:
            log.info("left out: %s", reason)
        rounds = decoding_speed.measure(engine, cases, *sizes, arguments.repeats)
    if arguments.json:
        print(json.dumps({name: [asdict(decoded) for decoded in results] for name, results in rounds.items()}))
    else:
        _print_table(arguments, cases, rounds)
    if changed := [name for name, results in rounds.items() if not all(each.has_plain_tokens for each in results)]:
        raise StrataError(f"These cases changed the answer, which is a fault in Strata: {'; '.join(changed)}.")


def _print_table(arguments: Namespace, cases: list[Case], rounds: dict[str, list[Decoded]]) -> None:
    print(f"{arguments.decode_tokens} tokens: medians of {arguments.repeats} interleaved rounds.", end=" ")
    print("Speed and cost are against plain decoding; a pipelined line is against the one above it.")
    titles = "speed", "ms/pass", "cost", "draft ms", "head ms", "tokens", "accepted", "bets won"
    width = max(len(case.name) for case in cases) + 2
    print(f"{'':{width}}{'tokens/s':24}" + "".join(f"{title:>10}" for title in titles))
    for case in cases:
        print(f"{case.name:{width}}{_figures(case, rounds)}")


def _figures(case: Case, rounds: dict[str, list[Decoded]]) -> str:
    results, speeds = rounds[case.name], [decoded.tok_s for decoded in rounds[case.name]]

    def middle(name: str) -> float:
        return median(getattr(decoded, name) for decoded in results)

    def ratio(name: str) -> str:
        pairs = zip(results, rounds[case.baseline], strict=True)
        return f"{median(getattr(own, name) / getattr(base, name) for own, base in pairs):.2f}x"

    cells = [ratio("tok_s"), f"{middle('pass_ms'):.2f}", ratio("pass_ms")]
    cells += [f"{middle(name):.2f}" for name in ("draft_ms", "head_ms", "tokens_per_window")]
    for part, whole in (("accepted", "drafted"), ("bets_won", "bets")):
        cells.append(f"{middle(part):.0f}/{middle(whole):.0f}" if middle(whole) else "-")
    return f"{f'{median(speeds):.1f} ({min(speeds):.1f}-{max(speeds):.1f})':24}" + "".join(f"{c:>10}" for c in cells)
