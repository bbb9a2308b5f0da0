"""Listens, in a thread of its own, so that the caller's can load the model and take signals."""

import gc
import ipaddress
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from strata.errors import StrataError
from strata.link.address import Address
from strata.main.api.app import create_app
from strata.main.api.options import ServerOptions
from strata.main.api.service import Service

# By then the engine has ended every reply, so this is only for their last bytes to go out.
_CLOSING_S = 5
# Longer than clients keep an idle connection, so that none sends on one that is just being closed.
_IDLE_CONNECTION_S = 120
# While one thread renders a prompt, the engine and the event loop wait this long each time they want the interpreter.
_SWITCH_INTERVAL_S = 0.0005


def shorten_pauses() -> None:
    """Tune the whole process for serving, once its model is loaded."""
    # All that is loaded stays, and a collection that walked it would stall every stream.
    gc.freeze()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)


def listen(options: ServerOptions) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or options.api_key or options.allow_no_key):
            raise StrataError(
                f"On {options.host}, anyone who reaches this machine could use the model. "
                "Set STRATA_API_KEY or --api-key, or pass --allow-no-key."
            )
        return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise StrataError(
            f"Cannot listen on {options.host!r:.100}, port {options.port}: {cause}. Choose another --host or --port."
        ) from None


@contextmanager
def serving(service: Service, listener: socket.socket) -> Iterator[str]:
    """Answer requests for as long as the block lasts. It is given the server's URL."""
    host, port, *_ = listener.getsockname()
    # Accepted sockets inherit this. Without it a small reply can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        create_app(service, ipaddress.ip_address(host).is_loopback),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        timeout_keep_alive=_IDLE_CONNECTION_S,
        timeout_graceful_shutdown=_CLOSING_S,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield f"http://{Address(host, port)}"
    finally:
        server.should_exit = True
        thread.join()
