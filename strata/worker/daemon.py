"""The life of a worker: claim the port, load the stage, and serve until told to stop."""

import errno
import ipaddress
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc

from strata.errors import StrataError
from strata.link.address import Address
from strata.link.batch import Stage
from strata.link.transport import METHOD_NAME, SERVICE_NAME, SILENCE_S, server_options
from strata.worker.service import Service

log = logging.getLogger(__name__)

# One stream is served. The other threads are there to refuse.
_NUM_THREADS = 8
# Time for main processes that waited through a failed load to hear why.
_FAREWELL_S = 1.0


def serve(
    load_stage: Callable[[], Stage],
    host: str,
    port: int,
    on_ready: Callable[[str], None],
    silence_s: float | None = SILENCE_S,
) -> None:
    """Serve a stage until SIGTERM or SIGINT. Call it from the main thread.

    The port is claimed before `load_stage` is called; 0 picks a free one. `on_ready` gets HOST:PORT once the stage is
    loaded. The stage is run from other threads, one at a time. A main process that answers no ping for `silence_s`
    loses the worker; None lets it stay suspended.
    """
    service = Service()
    handler = grpc.method_handlers_generic_handler(
        SERVICE_NAME, {METHOD_NAME: grpc.stream_stream_rpc_method_handler(service.link)}
    )
    server = grpc.server(ThreadPoolExecutor(_NUM_THREADS, "link"), [handler], options=server_options(silence_s))
    address = _listen(server, Address(host.removeprefix("[").removesuffix("]"), port))
    with _until_signal(), ExitStack() as cleanup:
        server.start()
        try:
            service.stage.set_result(load_stage())
        except BaseException as error:
            service.stage.set_exception(StrataError(f"the worker stopped while loading. {error}".strip()))
            server.stop(_FAREWELL_S).wait()
            raise
        cleanup.callback(service.close)
        cleanup.callback(server.stop, None)
        on_ready(str(address))
        while True:
            # A signal that lands on another thread is handled only when this one next wakes.
            time.sleep(1)


def _listen(server: grpc.Server, address: Address) -> Address:
    hosts = _probe(address)
    try:
        address = Address(address.host, server.add_insecure_port(str(address)))
    except RuntimeError:
        raise StrataError(f"cannot listen on {address}. Choose another --host or --port.") from None
    if not all(ipaddress.ip_address(host).is_loopback for host in hosts):
        log.warning(
            "listening on %s with no authentication or encryption: anyone who can reach it can use this worker", address
        )
    return address


def _probe(address: Address) -> list[str]:
    """The IP addresses behind `address` that can be bound. gRPC would log a failure at length, but not say why."""
    if not 0 <= address.port <= 65535:
        raise StrataError(f"--port {address.port} is out of range. Give one from 1 to 65535, or 0 for any free port.")
    try:
        candidates = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise StrataError(f"--host {address.host!r} is unknown. Give a name or IP address of this machine.") from None
    hosts = []
    cause = ""
    for family, _, _, _, socket_address in candidates:
        try:
            socket.create_server(socket_address, family=family).close()
            hosts.append(str(socket_address[0]))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise StrataError(
                    f"port {address.port} on {address.host} is already in use. "
                    "Stop the program that holds it, or choose another --port."
                ) from None
            # A name may also stand for an IPv6 address that this machine lacks.
            cause = os.strerror(error.errno or 0)
    if not hosts:
        raise StrataError(f"cannot listen on {address} ({cause}). Choose another --host or --port.")
    return hosts


@contextmanager
def _until_signal() -> Iterator[None]:
    """End the block quietly on SIGTERM or SIGINT. They arrive as an exception, which can cut a long load short."""
    previous = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    except KeyboardInterrupt:
        log.info("stopped")
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
