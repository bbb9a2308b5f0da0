"""A draft layer by itself and variants of its file."""

from contextlib import contextmanager
from dataclasses import replace

from strata.device.device import device_bytes
from strata.main.drafting import DraftOptions
from strata.main.drafting.chains import Chain
from strata.main.drafting.layout import DraftLayout, head_buffers
from strata.main.drafting.mtp import DraftLayer
from strata.main.head import Head
from strata.worker.options import StageConfig
from tests.support.forms import FORMS, opened


@contextmanager
def draft_layer(model, mtp=True, window=0, **stage):
    options = StageConfig(**{"max_context": 1024} | stage)
    with opened(FORMS[0]) as device:
        head = Head(model, device, num_slots=options.num_slots)
        yield DraftLayer(device, DraftLayout(model, head.layout, options, DraftOptions(mtp=mtp, mtp_window=window)))


def head_bytes(model, target, stage, options):
    return device_bytes(head_buffers(model, target, stage, options))


def logits_after(layer, slot, tokens, rows, start=0, given=()):
    """Feed the rows from `start` on, and give the logits that follow them, their next token and `given`."""
    layer.feed(slot, tokens, start, rows[start:])
    layer.run([Chain(slot, tokens[: len(rows) + 1], given=given)])
    return layer.logits(0)


def changed(file, metadata=(), tensors=()):
    """A value of None removes the entry, and a tensor takes the name that it is given under."""
    metadata = {key: value for key, value in {**file.metadata, **dict(metadata)}.items() if value is not None}
    tensors = {name: replace(t, name=name) for name, t in {**file.tensors, **dict(tensors)}.items() if t is not None}
    return replace(file, metadata=metadata, tensors=tensors)
