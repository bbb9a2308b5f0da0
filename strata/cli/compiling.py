"""`strata compile`. It prints the folder that holds the kernels."""

import logging
from argparse import Namespace
from itertools import chain

from strata.cli.options import from_flags, open_model
from strata.device.cache import compile_kernels, kernel_path
from strata.device.choice import target_of
from strata.device.plan import Kernel, kernels_of
from strata.device.target import TARGETS, Target
from strata.main.drafting import DraftOptions, head_kernels
from strata.measure.attention_speed import attention_kernels
from strata.measure.kernel_speed import REPORTED_LENGTHS, timed_kernels
from strata.model.architectures import Model
from strata.model.layout import MATRIX_TYPES
from strata.worker import speed
from strata.worker.check import checked_kernels
from strata.worker.stage import StageLayout, StageOptions

log = logging.getLogger(__name__)


def compile_ahead(arguments: Namespace) -> None:
    target = TARGETS[arguments.target] if arguments.target else target_of(arguments.device)
    if arguments.kernels:
        lengths = {*REPORTED_LENGTHS, *(length for _, length in arguments.shapes)}
        kernels = [*timed_kernels(target, arguments.types or MATRIX_TYPES, lengths), *attention_kernels(target)]
    else:
        options = from_flags(StageOptions, arguments), from_flags(DraftOptions, arguments)
        kernels = model_kernels(open_model(arguments.model), target, *options)
    num_compiled = compile_kernels(target, kernels)
    log.info("%d kernels for %s are ready; %d were compiled now", len(kernels), target.name, num_compiled)
    print(kernel_path(target, kernels[0]).parent)


def model_kernels(model: Model, target: Target, stage: StageOptions, drafting: DraftOptions) -> list[Kernel]:
    """All that a main process or a worker may launch for the model, however its layers are split."""
    num_layers = model.geometry.num_layers
    kernels = (
        *kernels_of(chain(*StageLayout(model, target, stage, 0, num_layers).launches.values())),
        *head_kernels(model, target, stage, drafting),
        # A stage checks the last matrix of each type that it has, which may be in any layer.
        *chain(*(checked_kernels(model, target, layer, layer + 1, stage.prefill) for layer in range(num_layers))),
        *speed.timed_kernels(model, target),
    )
    return list(dict.fromkeys(kernels))
