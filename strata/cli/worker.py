"""`strata worker`."""

import logging
from argparse import Namespace
from collections.abc import Callable

from strata.errors import StrataError
from strata.worker.owner import watch_owner

log = logging.getLogger(__name__)


def work(arguments: Namespace) -> None:
    if not arguments.owned:
        _serve(arguments, lambda address: log.info("listening on %s", address))
        return
    # The main process that started this one speaks for it, and may be suspended for as long as its user likes.
    owner = watch_owner()
    logging.getLogger("strata.worker").setLevel(logging.ERROR)
    log.setLevel(logging.ERROR)
    try:
        _serve(arguments, owner.report_address, silence_s=None)
    except StrataError as error:
        owner.report_error(error)
    except KeyboardInterrupt:
        pass


def _serve(arguments: Namespace, on_ready: Callable[[str], None], **link_options: None) -> None:
    # These imports are slow, and come after an owned worker has begun to watch its owner.
    from strata.cli.options import from_flags, open_model
    from strata.device.choice import open_device
    from strata.worker.daemon import serve
    from strata.worker.stage import DeviceStage, StageOptions

    def load() -> DeviceStage:
        model = open_model(arguments.model)
        begin, end = arguments.stage_begin, arguments.stage_end or model.geometry.num_layers
        stage = DeviceStage(model, open_device(arguments.device), from_flags(StageOptions, arguments), begin, end)
        log.info("layers [%d, %d) of %s, on %s", begin, end, stage.info.model_name, stage.info.device)
        return stage

    serve(load, arguments.host, arguments.port, on_ready, **link_options)
