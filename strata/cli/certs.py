"""`strata certs`."""

import logging
from argparse import Namespace

from strata.link.certificates import AUTHORITY_FOLDER, make_certificates

log = logging.getLogger(__name__)


def make(arguments: Namespace) -> None:
    for folder in make_certificates(arguments.out, arguments.hosts, arguments.names, arguments.days):
        print(folder)
    log.info(
        "Copy each folder to its machine, and give it to --tls there. Keep %s to yourself: it signs further workers.",
        arguments.out / AUTHORITY_FOLDER,
    )
