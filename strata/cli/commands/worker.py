"""`strata worker`. With no layers named, it loads those that a main process asks for, at that process's sizes.

With no MODEL, that process sends them too.
"""

import ipaddress
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from strata.errors import StrataError
from strata.folders import cache_folder
from strata.link.address import parse_address
from strata.link.options import TOKEN_VARIABLE, LinkOptions
from strata.options import group, switch
from strata.worker.daemon.owner import watch_owner
from strata.worker.disk.options import DiskOptions
from strata.worker.options import DaemonOptions, LayerRange, StageOptions, device_option, model_operand

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Arguments:
    model: str | None = model_operand(None, "; without it, the main process sends the layers")
    device: str = device_option()
    is_owned: bool = switch("--owned", None)
    layers: LayerRange = group(LayerRange)
    daemon: DaemonOptions = group(DaemonOptions)
    stage: StageOptions = group(StageOptions)
    disk: DiskOptions = group(DiskOptions)
    link: LinkOptions = group(LinkOptions, only=("tls_folder", "silence_s"))


def main(arguments: Arguments) -> None:
    if not arguments.is_owned:
        _serve_others(arguments)
        return
    # The main process that started this one speaks for it, and may be suspended for as long as its user likes.
    owner = watch_owner()
    logging.getLogger("strata.worker").setLevel(logging.ERROR)
    daemon, link = replace(arguments.daemon, drain_s=0), replace(arguments.link, silence_s=None, is_owned=True)
    try:
        _serve(replace(arguments, daemon=daemon, link=link), owner.report_address)
    except StrataError as error:
        owner.report_error(error)
    except KeyboardInterrupt:
        pass


def _serve_others(arguments: Arguments) -> None:
    """A worker that others can reach, or that takes files, makes a secret unless it was told how to let them in."""
    from strata.link.credentials import is_mutual
    from strata.worker.daemon.pairing import instructions, own_secret

    daemon, link, secret = arguments.daemon, arguments.link, None
    if arguments.model is None:
        if arguments.layers != LayerRange():
            raise StrataError(
                "--stage-begin and --stage-end need MODEL. Give it, or leave them out and give the main process "
                "--layer-split."
            )
        daemon = replace(daemon, host="0.0.0.0") if daemon.host is None else daemon
    if not (link.token or link.tls_folder or daemon.is_insecure) and (arguments.model is None or _is_exposed(daemon)):
        secret = own_secret()
        link = replace(link, token=secret.text)
    if arguments.model is None and not (link.token or is_mutual(link.tls_folder)):
        raise StrataError(
            "a worker with no MODEL stores what it is sent, so it must know its callers. Leave out --insecure and "
            f"--tls, or set {TOKEN_VARIABLE}, or give --tls a folder from `strata certs`."
        )

    def announce(address: str) -> None:
        log.info("listening on %s", address)
        if secret:
            log.info("%s", instructions(parse_address(address), secret))

    _serve(replace(arguments, daemon=daemon, link=link), announce)


def _is_exposed(daemon: DaemonOptions) -> bool:
    from strata.worker.daemon.listener import bindable_hosts

    hosts = bindable_hosts(replace(daemon.address, port=0), "--port")
    return not all(ipaddress.ip_address(host).is_loopback for host in hosts)


def _serve(arguments: Arguments, on_ready: Callable[[str], None]) -> None:
    # These imports are slow, and come after an owned worker has begun to watch its owner.
    from strata.model.layer_cache import LayerCache
    from strata.model.slices import open_for_layers
    from strata.worker.daemon.lifecycle import serve
    from strata.worker.daemon.receiver import ReceivingSource
    from strata.worker.daemon.source import ModelSource
    from strata.worker.disk.folder import Folder

    layers, daemon = arguments.layers, arguments.daemon
    source = ModelSource(
        lambda: None if arguments.model is None else open_for_layers(arguments.model),
        arguments.device,
        None if layers == LayerRange() else (layers.begin or 0, layers.end or 0),
        arguments.stage,
        LayerCache(cache_folder("received"), daemon.layer_cache_gib * 2**30),
        is_alone=_is_exposed(daemon),
        is_owned=arguments.is_owned,
        folder=Folder(arguments.disk) if arguments.disk.folder else None,
    )
    receiver = ReceivingSource(source) if arguments.model is None else None
    serve(receiver or source, daemon, arguments.link, on_ready, receiver)
