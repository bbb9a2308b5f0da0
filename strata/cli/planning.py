"""`strata plan`."""

import json
from argparse import Namespace
from dataclasses import replace
from functools import partial

from strata.cli.options import from_flags, open_model, placement
from strata.errors import StrataError
from strata.link.handshake import split_ranges
from strata.main.drafting import DraftOptions, head_bytes
from strata.main.placement import Placement, survey_cluster
from strata.main.planner.cards import paper_cluster, parse_cards
from strata.main.planner.plan import Planner
from strata.main.planner.report import plan_data, plan_lines
from strata.main.planner.site import Cluster
from strata.main.planner.timing import Split


def plan(arguments: Namespace) -> None:
    where, drafting = placement(arguments), from_flags(DraftOptions, arguments)
    cards = parse_cards(arguments.cards or ())
    if arguments.link_mbit and not cards:
        raise StrataError("--link-mbit goes with --cards, since a real link is measured. Leave it out.")
    model = open_model(arguments.model)
    if cards:
        needed = partial(head_bytes, model, stage=where.stage, options=drafting)
        cluster = paper_cluster(cards, where.stage, needed, arguments.link_mbit)
        cluster = replace(cluster, hop_value_bytes=2 if where.link.row_type == "bf16" else 4)
    else:
        cluster = survey_cluster(model, where, drafting)
    planner = Planner(model, cluster)
    chosen = planner.given(_split(cluster, where, model.geometry.num_layers)) if where.begins else planner.best()
    if arguments.json:
        print(json.dumps(plan_data(chosen)))
        return
    print(*plan_lines(chosen), sep="\n")
    if cards:
        print("These speeds are assumed from each card's rated bandwidth. None was measured.")


def _split(cluster: Cluster, where: Placement, num_layers: int) -> Split:
    """`--layer-split` as a range for each site. Those that may go unused come first."""
    spare = [site for site in cluster.sites if site.hop is None]
    ranges = split_ranges(where.begins, len(cluster.sites) - len(spare), num_layers)
    first = ranges[0][0]
    # A CPU that the planner added is not where the main process would put leading layers.
    if first and not (spare and (spare[-1].kind == "card" or spare[-1].name == cluster.head.name)):
        raise StrataError(
            f"`strata plan` cannot size layers [0, {first}) on a device that a worker uses too. "
            "Begin --layer-split with 0, or use auto."
        )
    return [*[(0, 0)] * (len(spare) - 1), *[(0, first)] * bool(spare), *ranges]
