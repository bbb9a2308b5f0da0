"""The shared secret, and the certificates in a --tls folder."""

import hashlib
import hmac
import os
import ssl
from pathlib import Path
from typing import NoReturn

import grpc

from strata.errors import StrataError
from strata.link.options import TOKEN_VARIABLE

# As in a Kubernetes TLS secret, so that one can be mounted as the folder.
AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.crt", "tls.crt", "tls.key"
_MAX_TOKEN_BYTES = 1024


def token_bytes(token: str) -> bytes:
    data = os.fsencode(token)
    if len(data) > _MAX_TOKEN_BYTES:
        raise StrataError(f"{TOKEN_VARIABLE} has {len(data)} bytes. Use at most {_MAX_TOKEN_BYTES}.")
    return data


def is_same_token(offered: bytes, expected: bytes) -> bool:
    """In constant time. Comparing digests hides the length too."""
    return hmac.compare_digest(hashlib.sha256(offered).digest(), hashlib.sha256(expected).digest())


def is_mutual(folder: Path | None) -> bool:
    """Whether a worker with this folder asks for the main process's certificate."""
    # A link that leads nowhere must fail to load, rather than turn the check off.
    return folder is not None and os.path.lexists(folder / AUTHORITY_FILE)


def channel_credentials(folder: Path | None) -> grpc.ChannelCredentials | None:
    if folder is None:
        return None
    has_identity = any(os.path.lexists(folder / name) for name in (KEY_FILE, CERTIFICATE_FILE))
    return grpc.ssl_channel_credentials(_authority(folder), *(_identity(folder) if has_identity else ()))


def server_credentials(folder: Path | None) -> grpc.ServerCredentials | None:
    if folder is None:
        return None
    authority = _authority(folder) if is_mutual(folder) else None
    return grpc.ssl_server_credentials([_identity(folder)], authority, require_client_auth=bool(authority))


# gRPC would take any bytes, and later fail without a reason. So the standard library tries the files first.


def _authority(folder: Path) -> bytes:
    path = folder / AUTHORITY_FILE
    data = _read(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise StrataError(f"{path} holds no certificate in PEM form. Copy it again from `strata certs`.") from None
    return data


def _identity(folder: Path) -> tuple[bytes, bytes]:
    key, certificate = folder / KEY_FILE, folder / CERTIFICATE_FILE
    pair = _read(key), _read(certificate)

    def refuse_password() -> NoReturn:
        raise StrataError(f"{key} is locked with a password. Give a key without one.")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError:
        raise StrataError(
            f"{certificate} and {key} are not a certificate and its key in PEM form. "
            "Copy both again from `strata certs`."
        ) from None
    return pair


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise StrataError(
            f"cannot read {path} ({error.strerror}). Give --tls one of the folders that `strata certs` makes."
        ) from None
