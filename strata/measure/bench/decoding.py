"""What wider windows, drafts, slots and pipelined speculation do for decoding, all on one loaded engine.

Every case continues the same prompt by sampling, which keeps random weights from repeating one token, and with it one
set of experts. Each must give the plain run's tokens.
"""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from strata.main.drafting import Drafter, DraftOptions
from strata.main.drafting.odds import LAYER_KINDS, Guess
from strata.main.engine import Engine
from strata.main.request import Request, Token
from strata.main.sampler import SamplingOptions
from strata.measure.bench.scripted_drafter import FreeDrafter, ScriptedDrafter
from strata.progress import progress_bar

_PIPELINE_NEEDS = "two stages, and --mtp or --acceptance"
_SAMPLED = SamplingOptions(temperature=1, top_p=1)
_PLAIN = DraftOptions(spec=0)
_DEFAULT_SPEC = 4
_WINDOW_ROWS = (2, 4, 8)
_COPY_CUE = 16
# A trained layer knows its good guesses: at 76% in all, half are right at about 95% and half at about 55%.
_CONFIDENCE = 0.8
# A wrong guess is a token this far on. With synthetic routing it misses as many experts as a real wrong one would.
_WRONG_BY = 8


@dataclass(frozen=True)
class Case:
    """`acceptance` scripts how often a draft is right if the one before it was. It then applies to the draft layer's
    guesses if `drafting` has one, and otherwise stands in for a drafter that costs nothing and always fills a window.
    If it `is_mixed`, half of the guesses are sure ones, and say so.
    """

    name: str
    baseline: str = "plain"
    drafting: DraftOptions = _PLAIN
    acceptance: float | None = None
    num_slots: int = 1
    pipeline_windows: int = 0
    copies: bool = False
    is_mixed: bool = False


@dataclass(frozen=True)
class Decoded:
    """`pass_ms` is the time for one window of every slot, of which drafting and the head are parts."""

    tok_s: float
    pass_ms: float
    draft_ms: float
    head_ms: float
    tokens_per_window: float
    drafted: int
    accepted: int
    bets: int
    bets_won: int
    has_plain_tokens: bool


def cases(
    engine: Engine, drafting: DraftOptions, topics: Collection[str], acceptances: Sequence[float]
) -> tuple[list[Case], list[str]]:
    """The cases of those topics that this engine can run, and what the other topics need."""
    status, spec = engine.status(), drafting.spec or _DEFAULT_SPEC
    needs = {
        "mtp": None if drafting.mtp else "--mtp",
        "learned": None if drafting.mtp else "--mtp",
        "slots": None if status.num_slots > 1 else "--batch 2 or more",
        "pipeline": None if len(status.stages) > 1 and (drafting.mtp or acceptances) else _PIPELINE_NEEDS,
    }
    left_out = [f"{topic} needs {needs[topic]}" for topic in topics if needs.get(topic)]
    topics, found = {topic for topic in topics if not needs.get(topic)}, [Case("plain")]
    if "windows" in topics:
        found += [Case(f"{n} rows, scripted 100%", "plain", DraftOptions(n), 1.0) for n in _WINDOW_ROWS]
    if "lookup" in topics:
        lookup, base = replace(drafting, mtp=False), "plain, copying"
        found.append(Case("lookup at --spec 2, new text", "plain", replace(lookup, spec=2)))
        found.append(Case("lookup at learned prices, new text", "plain", replace(lookup, spec=None)))
        if not acceptances:
            found += [Case(base, base, copies=True), Case("lookup, copying", base, lookup, copies=True)]
    name = f"{'MTP' if drafting.mtp else 'free drafts'} at --spec {spec}"
    real = Case(name, "plain", replace(drafting, spec=spec, suffix_draft=0))
    drafted = _scripted(real, acceptances)
    if topics & {"mtp", "pipeline"}:
        for case in dict.fromkeys(drafted):
            found.append(case)
            if "pipeline" in topics:
                found.append(replace(case, name=f"{case.name}, pipelined", baseline=case.name, pipeline_windows=2))
    # Without --spec, the policy learns its prices in each run from nothing, and that counts against it.
    real = Case("MTP at learned prices", "plain", replace(drafting, spec=None, spec_min_p=None))
    learned = _scripted(real, acceptances) if "learned" in topics else []
    found += learned
    found += [replace(case, name=f"{case.name}, half sure", is_mixed=True) for case in learned if acceptances]
    if "slots" in topics:
        slots, base = f"{status.num_slots} slots", f"{status.num_slots} slots, plain"
        found.append(Case(base, num_slots=status.num_slots))
        found += [replace(c, name=f"{slots}, {c.name}", baseline=base, num_slots=status.num_slots) for c in learned]
        if "mtp" in topics:
            found.append(replace(drafted[0], name=f"{slots}, {drafted[0].name}", num_slots=status.num_slots))
    return found, left_out


def _scripted(real: Case, acceptances: Sequence[float]) -> list[Case]:
    return [replace(real, name=f"{real.name}, scripted {rate:.0%}", acceptance=rate) for rate in acceptances] or [real]


def measure(
    engine: Engine, chosen: Sequence[Case], prompt_tokens: int, decode_tokens: int, num_rounds: int
) -> dict[str, list[Decoded]]:
    """The cases take turns, so that all meet the same noise. Prefill is not timed."""
    prompt = random.Random(0).choices(range(engine.model.geometry.vocab_size), k=prompt_tokens)
    seeds = range(max(case.num_slots for case in chosen))
    requests = {False: [Request(prompt, decode_tokens + 1, replace(_SAMPLED, seed=seed)) for seed in seeds]}
    if any(case.copies for case in chosen):
        # A trained model that has seen a text, and then its start again, goes on to copy it.
        text = list(engine.generate(prompt, decode_tokens + _COPY_CUE, _SAMPLED))
        requests[True] = [Request([*text, *text[:_COPY_CUE]], decode_tokens + 1, SamplingOptions(temperature=0))]
    truths = {copies: _texts(engine, [replace(r, draft=False) for r in each]) for copies, each in requests.items()}
    rounds: dict[str, list[Decoded]] = {case.name: [] for case in chosen}
    with progress_bar("bench", num_rounds * len(chosen), "run") as bar:
        for _ in range(num_rounds):
            for case in chosen:
                drafter = _drafter(engine.drafter, case, truths[case.copies])
                engine.reconfigure(replace(engine.decoding, pipeline_windows=case.pipeline_windows), drafter)
                rounds[case.name].append(_decode(engine, case, requests[case.copies], truths[case.copies]))
                bar.update()
    return rounds


def context_needed(prompt_tokens: int, decode_tokens: int) -> int:
    return max(prompt_tokens + _COPY_CUE, decode_tokens + 2 * _COPY_CUE) + decode_tokens + 1


def _texts(engine: Engine, requests: Sequence[Request]) -> list[list[int]]:
    """Each prompt with its answer. The requests take the slots in order."""
    generations = [*map(engine.submit, requests)]
    return [[*each.request.prompt, *(event.id for event in each if isinstance(event, Token))] for each in generations]


def _drafter(other: Drafter, case: Case, truths: Sequence[Sequence[int]]) -> Drafter:
    if case.acceptance is None:
        return ScriptedDrafter(other, case.drafting)
    rng, size = random.Random(1), other.model.geometry.vocab_size
    guesses = [[_guess(rng, token, size, case.acceptance, case.is_mixed) for token in truth] for truth in truths]

    def script(slot: int, position: int) -> Guess:
        return guesses[slot][position]

    if case.drafting.mtp:
        return ScriptedDrafter(other, case.drafting, script)
    return FreeDrafter(other, case.drafting.max_layer_drafts, script, case.acceptance)


def _guess(rng: random.Random, token: int, vocab_size: int, chance: float, is_mixed: bool) -> Guess:
    side = rng.choice((-1, 1)) if is_mixed else 0
    if rng.random() >= chance + side * _CONFIDENCE * min(chance, 1 - chance):
        token = (token + _WRONG_BY) % vocab_size
    return Guess(token, LAYER_KINDS[1 if side < 0 else -1])


def _decode(engine: Engine, case: Case, requests: Sequence[Request], truths: Sequence[Sequence[int]]) -> Decoded:
    before = engine.status()
    # The draft layer has to read the prompt itself. That slows the decoding after it, since slots start one after
    # another and an expert cache loses the last run's experts. So the cases that it is compared with read it too.
    reuse = not engine.drafter.loaded_layer
    texts = _texts(engine, [replace(request, reuse=reuse) for request in requests[: case.num_slots]])
    after = engine.status()
    gained = {name: value - getattr(before.totals, name) for name, value in vars(after.totals).items()}
    num_tokens, ms_each = gained["windows"] + gained["accepted"], 1e3 * case.num_slots / gained["windows"]
    return Decoded(
        tok_s=num_tokens / gained["decode_s"],
        pass_ms=gained["decode_s"] * ms_each,
        draft_ms=gained["draft_s"] * ms_each,
        head_ms=gained["head_s"] * ms_each,
        tokens_per_window=num_tokens / gained["windows"],
        has_plain_tokens=texts == truths[: case.num_slots],
        **{name: gained[name] for name in ("drafted", "accepted", "bets", "bets_won")},
    )
