"""The life of a worker: claim the port, load the stage, serve until told to stop, and drain."""

import logging
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from strata import host
from strata.link.address import Address
from strata.link.options import LinkOptions
from strata.link.transport import LINK_METHOD, WATCH_METHOD
from strata.worker.daemon import health
from strata.worker.daemon.lease import Lease
from strata.worker.daemon.listener import Listener, bindable_hosts, check_exposure
from strata.worker.daemon.resident import Resident, StageSource
from strata.worker.daemon.service import Receiver, Service
from strata.worker.daemon.watchdog import Watchdog
from strata.worker.options import DaemonOptions

log = logging.getLogger(__name__)

# A main process that sends nothing for this long is between answers.
_IDLE_S = 1.0
# Time for main processes to hear why the worker stops.
_SHUTDOWN_GRACE_S = 1.0


class _Terminated(KeyboardInterrupt):
    """SIGTERM."""


def serve(
    source: StageSource,
    options: DaemonOptions,
    link: LinkOptions,
    on_ready: Callable[[str], None],
    receiver: Receiver | None = None,
) -> None:
    """Serve until SIGTERM, which drains, or SIGINT, which does not. Call it from the main thread.

    The port is claimed before anything is loaded. `on_ready` gets HOST:PORT once a main process can be served.
    """
    silence_s = link.silence_s or 0
    watchdog = Watchdog(link)
    resident = Resident(source, watchdog)
    lease = Lease(challenge_s=silence_s / 2 or link.connect_s, fence_s=silence_s)
    is_ready = False
    public = dict.fromkeys((health.CHECK_METHOD, health.WATCH_METHOD), partial(health.answer, lambda: is_ready))
    guarded = {LINK_METHOD: Service(resident, lease, watchdog, receiver).link, WATCH_METHOD: lease.watch}

    address = options.address
    check_exposure(address, bindable_hosts(address, "--port"), link, options.is_insecure)
    with _until_signal(), ExitStack() as cleanup:
        cleanup.callback(_close, resident)
        listener = Listener(address, link, guarded, public)
        listener.start()
        cleanup.callback(listener.stop, _SHUTDOWN_GRACE_S)
        cleanup.callback(lease.evict, "the link was lost (the worker is shutting down).")
        if options.health_port is not None:
            probed = Address(address.host, options.health_port)
            bindable_hosts(probed, "--health-port")
            prober = Listener(probed, LinkOptions(token=""), {}, public)
            prober.start()
            cleanup.callback(prober.stop, 0)
            log.info("health checks on %s", prober.address)
        resident.open()
        with suppress(_Terminated):
            is_ready = True
            on_ready(str(listener.address))
            while True:
                resident.work(host.WAKE_S)
        is_ready, listener.is_draining = False, True
        _drain(watchdog, options.drain_s)
        raise _Terminated


def _drain(watchdog: Watchdog, drain_s: float) -> None:
    """Go on serving the main process until it pauses, so that the answers in progress end without a rebuild."""
    deadline = time.monotonic() + drain_s
    if drain_s and watchdog.idle_s < _IDLE_S:
        log.info("draining for at most %g s", drain_s)
    while watchdog.idle_s < _IDLE_S and time.monotonic() < deadline:
        time.sleep(host.WAKE_S)


def _close(resident: Resident) -> None:
    if not resident.close(_SHUTDOWN_GRACE_S):
        # The interpreter would tear the runtime down under the batch.
        log.info("stopped in the middle of a batch")
        os._exit(0)


@contextmanager
def _until_signal() -> Iterator[None]:
    """End the block quietly on SIGTERM or SIGINT. They arrive as an exception, which can cut a long load short."""

    def interrupt(number: int, frame: object) -> None:
        raise _Terminated if number == signal.SIGTERM else KeyboardInterrupt

    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    except KeyboardInterrupt:
        log.info("stopped")
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
