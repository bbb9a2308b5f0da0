"""The two ends of the model that the main process holds: tokens to rows, and rows to logits."""

from collections.abc import Iterator, Sequence

import numpy as np

from strata.device.device import Device
from strata.device.plan import Buffer, Kernel
from strata.device.replay import Plans
from strata.device.target import Target
from strata.kernels.sizes import LANES, SHORTLIST_CLASSES, SHORTLIST_FIELDS
from strata.model.architectures import Model
from strata.model.tensor_types import decode_picked_rows
from strata.model.workspace import Workspace

_MAX_ROWS = 32


def embed(model: Model, tokens: Sequence[int]) -> np.ndarray:
    """The tokens' rows, read from the mapped table: float32, (len(tokens), width)."""
    return decode_picked_rows(model.embedding, tokens)


class HeadLayout:
    """The head's buffers and launches for a target, with no device involved."""

    def __init__(self, model: Model, target: Target) -> None:
        block = model.head(target)
        self.work = Workspace(target, model.geometry.row_width, _MAX_ROWS)
        self.logits, self.stride = self.work.products(block.projection, _MAX_ROWS), block.projection.num_outputs
        self.shortlist = Buffer(4 * SHORTLIST_FIELDS * SHORTLIST_CLASSES)
        self.launches = {width: list(block.launches(self.work, width)) for width in (1, _MAX_ROWS)}
        arguments = self.logits, self.shortlist, model.geometry.vocab_size, self.stride
        self.launches[1].append(
            self.work.independent(Kernel.of("head.shortlist"), SHORTLIST_CLASSES // LANES, *arguments)
        )


class Head:
    """The final norm and the output matrix."""

    def __init__(self, model: Model, device: Device, reserve_mib: int = 0) -> None:
        self._device, self._vocab_size = device, model.geometry.vocab_size
        self._layout = HeadLayout(model, device.target)
        self._plans = Plans(device, self._layout.launches, reserve_mib)

    def logits(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Each row's logits: float32, (vocabulary,)."""
        for start in range(0, len(rows), _MAX_ROWS):
            piece = rows[start : start + _MAX_ROWS]
            self._replay(piece)
            yield from self._read_logits(len(piece))

    def best(self, row: np.ndarray, count: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Ids and logits that include the row's `count` best with all their ties, and any that is not finite.

        The whole row is read back only if `count` is None, or if the device's shortlist may have missed one.
        """
        self._replay(row[None])
        if count is not None:
            fields = np.empty((SHORTLIST_FIELDS, SHORTLIST_CLASSES), np.float32)
            self._device.read(self._layout.shortlist, fields)
            # No token outside the list beats the greatest third-best logit.
            sure = fields[2:4] > fields[4].max()
            if np.count_nonzero(sure) >= count:
                return fields[:2].view(np.int32)[sure], fields[2:4][sure]
        return np.arange(self._vocab_size), self._read_logits(1)[0]

    def _replay(self, rows: np.ndarray) -> None:
        self._layout.work.upload(self._device, rows)
        self._plans.replay(len(rows))

    def _read_logits(self, num_rows: int) -> np.ndarray:
        logits = np.empty((num_rows, self._layout.stride), np.float32)
        return self._device.read(self._layout.logits, logits)[:, : self._vocab_size]
