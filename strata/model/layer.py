"""A layer is a few blocks in a row, some of which keep state for each slot."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

from strata.device.device import Device
from strata.device.plan import Launch
from strata.model.workspace import Workspace


class Block(Protocol):
    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        """The block's part of a pass of up to `width` rows."""


@runtime_checkable
class Stateful(Protocol):
    def digest(self, device: Device, slot: int, pages: Sequence[int], length: int) -> bytes:
        """Of the state of a slot that has `length` rows in `pages`, whatever its layout on the device."""


class Layer:
    def __init__(self, *blocks: Block) -> None:
        self.blocks = blocks

    def launches(self, work: Workspace, width: int) -> Iterator[Launch]:
        for block in self.blocks:
            yield from block.launches(work, width)

    def digest(self, device: Device, slot: int, pages: Sequence[int], length: int) -> bytes:
        digests = [block.digest(device, slot, pages, length) for block in self.blocks if isinstance(block, Stateful)]
        return hashlib.sha256(b"".join(digests)).digest()
