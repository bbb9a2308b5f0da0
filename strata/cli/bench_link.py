"""`strata bench --link`."""

import json
from argparse import Namespace
from dataclasses import asdict

from strata.cli.engine import open_engine
from strata.cli.options import open_model
from strata.errors import StrataError
from strata.measure.link_speed import time_links
from strata.measure.model_speed import Job


def bench_link(arguments: Namespace) -> None:
    job = Job(arguments.prompt_tokens, arguments.decode_tokens)
    if job.context > arguments.max_context:
        raise StrataError(f"The benchmark needs a context of {job.context}. Raise --max-context.")
    with open_engine(arguments, open_model(arguments.model)) as engine:
        report = time_links(engine, job, arguments.repeats)
    print(json.dumps(asdict(report)) if arguments.json else "\n".join(report.lines()))
