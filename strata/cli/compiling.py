"""`strata compile`. It prints the folder that holds the kernels."""

import logging
from argparse import Namespace
from itertools import chain

from strata.cli.options import from_flags, open_model
from strata.device.cache import compile_kernels, kernel_path
from strata.device.choice import target_of
from strata.device.plan import kernels_of
from strata.device.target import TARGETS
from strata.main.head import HeadLayout
from strata.measure.kernel_speed import timed_kernels
from strata.model.layout import MATRIX_TYPES
from strata.worker.stage import StageLayout, StageOptions

log = logging.getLogger(__name__)


def compile_ahead(arguments: Namespace) -> None:
    target = TARGETS[arguments.target] if arguments.target else target_of(arguments.device)
    if arguments.kernels:
        kernels = timed_kernels(target, arguments.types or MATRIX_TYPES)
    else:
        model = open_model(arguments.model)
        stage = StageLayout(model, target, from_flags(StageOptions, arguments), 0, model.geometry.num_layers)
        kernels = kernels_of(chain(*stage.launches.values(), *HeadLayout(model, target).launches.values()))
    num_compiled = compile_kernels(target, kernels)
    log.info("%d kernels for %s are ready; %d were compiled now", len(kernels), target.name, num_compiled)
    print(kernel_path(target, kernels[0]).parent)
