"""A worker's open ports: who may call, and which thread answers."""

import errno
import ipaddress
import logging
import os
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import closing, suppress

import grpc

from strata.errors import StrataError
from strata.link.address import Address
from strata.link.credentials import AUTHORITY_FILE, is_mutual, is_same_token, server_credentials, token_bytes
from strata.link.options import TOKEN_VARIABLE, LinkOptions
from strata.link.stream import Server, ServerStream, StreamEnded
from strata.link.transport import LINK_METHOD, TOKEN_KEY, server_options
from strata.worker.tenancy import peer_name

log = logging.getLogger(__name__)

# Counted for each method, so that callers without the secret cannot crowd out those with it.
_MAX_CALLS = 32

Handlers = Mapping[str, Callable[[ServerStream], None]]


class Listener:
    """Claims the port at once. `guarded` methods need the secret, and `public` ones do not."""

    def __init__(self, address: Address, options: LinkOptions, guarded: Handlers, public: Handlers) -> None:
        self._token = token_bytes(options.token)
        self._guarded, self._handlers = guarded, {**guarded, **public}
        self._room = {method: threading.Semaphore(_MAX_CALLS) for method in self._handlers}
        self.is_draining = False
        credentials = server_credentials(options.tls_folder)
        self._server = Server(server_options(options.silence_s), self._accept)
        self.address = Address(address.host, self._server.bind(str(address), credentials))
        if not self.address.port:
            raise StrataError(f"cannot listen on {address}. Choose another --host or --port.")
        self.start, self.stop = self._server.start, self._server.stop

    def _accept(self, stream: ServerStream) -> None:
        refusal = self._refusal(stream)
        if refusal:
            stream.cancel(*refusal)
            stream.close()
        else:
            threading.Thread(target=self._answer, args=(stream,), name="link", daemon=True).start()

    def _refusal(self, stream: ServerStream) -> tuple[grpc.StatusCode, str] | None:
        if stream.method not in self._handlers:
            return grpc.StatusCode.UNIMPLEMENTED, "there is no such method on this port."
        if stream.method in self._guarded:
            offered = stream.metadata.get(TOKEN_KEY, b"")
            assert isinstance(offered, bytes)
            if self._token and not is_same_token(offered, self._token):
                fault = "the shared secret is wrong" if offered else "the worker needs the shared secret"
                if stream.method == LINK_METHOD:
                    log.warning("refused %s: %s", peer_name(stream), fault)
                return grpc.StatusCode.UNAUTHENTICATED, f"{fault}. Set {TOKEN_VARIABLE} to the same on both machines."
            if self.is_draining:
                return grpc.StatusCode.ABORTED, "the worker is shutting down."
        if not self._room[stream.method].acquire(blocking=False):
            return grpc.StatusCode.ABORTED, f"the worker has {_MAX_CALLS} such calls already."
        return None

    def _answer(self, stream: ServerStream) -> None:
        try:
            with closing(stream), suppress(StreamEnded):
                self._handlers[stream.method](stream)
        finally:
            self._room[stream.method].release()


def check_exposure(address: Address, hosts: list[str], options: LinkOptions, is_insecure: bool) -> None:
    """Refuse to serve strangers, unless told to. `hosts` are the IP addresses behind `address`."""
    if all(ipaddress.ip_address(host).is_loopback for host in hosts):
        return
    if not (options.token or is_mutual(options.tls_folder)):
        if not is_insecure:
            raise StrataError(
                f"anyone who can reach {address.host} could use this worker. Set {TOKEN_VARIABLE} to a shared secret, "
                f"or give --tls a folder with a {AUTHORITY_FILE} from `strata certs`, or accept that with --insecure."
            )
        log.warning("listening with no authentication: anyone who can reach %s can use this worker", address.host)
    elif not options.tls_folder:
        log.warning("listening without --tls: the secret and the rows cross the network unencrypted")


def bindable_hosts(address: Address, flag: str) -> list[str]:
    """The IP addresses behind `address` that can be bound. gRPC would log a failure at length, but not say why."""
    if not 0 <= address.port <= 65535:
        raise StrataError(f"{flag} {address.port} is out of range. Give one from 1 to 65535, or 0 for any free port.")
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
                    f"Stop the program that holds it, or choose another {flag}."
                ) from None
            # A name may also stand for an IPv6 address that this machine lacks.
            cause = os.strerror(error.errno or 0)
    if not hosts:
        raise StrataError(f"cannot listen on {address} ({cause}). Choose another --host or {flag}.")
    return hosts
