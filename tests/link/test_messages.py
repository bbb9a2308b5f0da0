import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import pytest
from google.protobuf import descriptor_pb2

from strata import __version__
from strata.arithmetic import ARITHMETIC
from strata.errors import StrataError
from strata.link import messages
from strata.link import stage_pb2 as pb
from strata.link.batch import Batch, Span
from strata.link.messages import Hello
from tests.support.stand_in_stage import MODEL, ROOT, batch_of

pytestmark = pytest.mark.quick

WIDE = Hello(replace(MODEL, row_width=1024, input_width=1024))


def decode(pieces, link):
    receive = partial(next, iter(pieces), b"")
    return messages.decode_batch(messages.parse(pb.Request, receive()), receive, link)


def test_the_stubs_match_the_contract(tmp_path):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Istrata/link=proto"]
    subprocess.run([*protoc, f"-o{tmp_path / 'set'}", "strata/link/stage.proto"], cwd=ROOT, check=True)
    (contract,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in chain(contract.message_type, *(message.nested_type for message in contract.message_type)):
        for field in message.field:
            field.ClearField("json_name")  # Generated code leaves these out.
    assert contract == descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)


@pytest.mark.parametrize(("num_rows", "num_messages"), [(0, 1), (1, 1), (256, 1), (257, 2), (512, 2), (700, 3)])
def test_a_batch_survives_with_every_bit(num_rows, num_messages):
    spans = (Span(2, 5, num_rows, 0, num_rows, num_accepted=1, num_dropped=2), Span(0, 0, 0, 0, 0, reset=True))
    bits = np.random.default_rng(0).integers(0, 2**32, (num_rows, 1024), np.uint32)
    pieces = list(messages.encode_batch(Batch(spans, bits.view(np.float32)), WIDE))
    batch = decode(pieces, WIDE)
    assert (len(pieces), batch.spans, batch.rows.flags.writeable) == (num_messages, spans, True)
    np.testing.assert_array_equal(batch.rows.view(np.uint32), bits)


def test_rows_cross_as_little_endian_whatever_their_layout():
    rows = np.arange(16, dtype=">f4").reshape(8, 2).T
    (data,) = messages.encode_batch(Batch((Span(0, 0, 2, 2, 0),), rows), Hello(MODEL))
    assert pb.Request.FromString(data).rows[:8] == bytes.fromhex("00000000 00000040")


def test_bf16_rows_are_rounded_to_the_nearest_in_half_the_bytes():
    link = replace(WIDE, row_type="bf16")
    sent = batch_of(Span(0, 0, 700, 700, 0), width=1024)
    ties = [1 + 2**-8, 1 + 3 * 2**-8]
    sent.rows[0, :5] = *ties, -np.inf, -0.0, 0
    sent.rows.view(np.uint32)[0, 4] = 0xFFFFFFFF
    pieces = list(messages.encode_batch(sent, link))
    rows = decode(pieces, link).rows
    assert len(pieces) == 2 and sum(map(len, pieces)) < sent.rows.nbytes * 0.51
    np.testing.assert_array_equal(rows[0, :5], [1, 1 + 2**-6, -np.inf, 0, np.nan])
    np.testing.assert_allclose(rows[1:], sent.rows[1:], rtol=2**-8)


def test_a_batch_that_is_cut_off_is_refused():
    first, _ = messages.encode_batch(batch_of(Span(0, 0, 300, 300, 0), width=1024), WIDE)
    for pieces in ([first], [first, first]):
        with pytest.raises(StrataError, match="1228800 bytes, but 1048576 came"):
            decode(pieces, WIDE)


def test_rows_of_the_wrong_shape_are_not_sent():
    with pytest.raises(StrataError, match=r"\(1, 8\).*\(1, 9\)"):
        messages.encode_batch(batch_of(Span(0, 0, 1, 1, 1), width=9), Hello(MODEL))


def test_a_workers_version_is_named():
    with pytest.raises(StrataError, match="worker speaks protocol version 9 and the main process version 3"):
        messages.decode_hello(pb.Reply(hello=pb.Hello(protocol_version=9)))


def test_releases_that_cannot_work_together_are_named():
    ours = re.escape(__version__)
    with pytest.raises(StrataError, match=f"worker is Strata 7.1 and the main process Strata {ours}"):
        messages.decode_introduction(pb.Reply(introduction=pb.Introduction(protocol_version=9, release="7.1")), 4)
    reply = messages.parse(pb.Reply, messages.encode_introduction(None))
    reply.introduction.arithmetic, reply.introduction.release = 99, "7.2"
    with pytest.raises(StrataError, match=r"arithmetic 99 .* worker is Strata 7\.2"):
        messages.decode_introduction(reply, 4)
    with pytest.raises(StrataError, match=f"worker is Strata {ours} and the main process an earlier release"):
        messages.decode_hello(pb.Request(hello=pb.Hello(protocol_version=2)))


@pytest.mark.parametrize(
    ("envelope", "worker", "main"), [(pb.Reply, 99, ARITHMETIC), (pb.Request, ARITHMETIC, 99)], ids=["main", "worker"]
)
def test_another_arithmetic_is_refused_with_both_numbers(envelope, worker, main):
    message = messages.parse(envelope, messages.encode_hello(envelope, Hello(MODEL)))
    assert messages.decode_hello(message) == Hello(MODEL)
    message.hello.arithmetic = 99
    with pytest.raises(StrataError, match=f"worker .* arithmetic {worker} and the main process .* arithmetic {main},"):
        messages.decode_hello(message)


def test_a_peers_text_cannot_drive_the_terminal():
    data = messages.encode_hello(pb.Reply, Hello(replace(MODEL, model_name="é\x1b[2J\nforged")))
    assert messages.decode_hello(messages.parse(pb.Reply, data)).stage.model_name == r"é\x1b[2J\nforged"
