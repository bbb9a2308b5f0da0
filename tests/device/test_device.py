from contextlib import closing, nullcontext
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from strata import host
from strata.device import sycl
from strata.device.choice import choose, open_device, target_of
from strata.device.plan import Buffer, Kernel, Launch
from strata.device.replay import Plans
from strata.device.sycl_opencl import OpenClDevice
from strata.errors import DeviceLost, StrataError
from tests.support.forms import FORMS, GPU_FORM, OUTER_FORMS, loaded, opened


def test_an_unknown_device_lists_those_that_exist():
    with pytest.raises(StrataError, match=r"no device 'cuda:99'.* cpu \(.*cpu:portable"):
        open_device("cuda:99")


def test_a_gpu_need_not_be_present_to_have_a_target():
    names = [target_of(name).name for name in ("cuda:3", "level_zero:0", "opencl:1", "cpu:portable")]
    assert names == ["nvidia", "intel-gpu", "intel-gpu", "cpu-portable"]


@pytest.mark.parametrize(
    ("level_zero", "opencl", "expected"),
    [([32, 512], [32, 512], "level_zero:1"), ([], [160], "opencl:0"), ([32], [32], "cpu")],
)
def test_the_default_is_the_largest_gpu_that_beats_a_processor(monkeypatch, level_zero, opencl, expected):
    find = sycl.find_devices

    def find_with_gpus(backend, kind):
        sizes = {"level_zero": level_zero, "opencl": opencl}[backend]
        gpus = [SimpleNamespace(name="Arc", vendor="Intel(R) Corporation", max_compute_units=n) for n in sizes]
        return gpus if kind == "gpu" else find(backend, kind)

    monkeypatch.setattr(host, "has_nvidia_driver", lambda: False)
    monkeypatch.setattr(sycl, "find_devices", find_with_gpus)
    assert choose("auto").name == expected


def test_a_gpus_way_of_copying_and_launching_works_through_the_queue():
    """The CPU device stands in for the GPU, with none of the shortcuts that it gets as itself."""
    device = OpenClDevice("stand-in", sycl.find_devices("opencl", "cpu")[0], target_of("cpu:intel-gpu"))
    source, out, copy = Buffer.holding(np.arange(512, dtype=np.int32)), Buffer(128), Buffer(128)
    replay = loaded(
        device, {1: [Launch(Kernel.of("bandwidth.read"), 1, 2, dict(source=source, out=out, num_words=256))]}
    )[1]
    device.load([copy])
    for first in (0, 1000):
        device.write(source, np.array([first], np.int32))
        replay()
        device.copy(copy, out)
        assert device.read(copy, np.empty((2, 16), np.int32)).sum(axis=1).tolist() == [32640 + first, 98176]
    assert device.read(copy, np.empty((0, 16), np.int32)).size == 0
    device.close()


def test_a_gpus_free_memory_counts_all_that_the_process_has_on_it():
    card = sycl.find_devices("opencl", "cpu")[0]
    head, stage = (OpenClDevice("stand-in", card, target_of("opencl:0")) for _ in range(2))
    empty = stage.free_bytes()
    head.load([Buffer(3 << 20), Buffer(1 << 20, in_host=True)])
    stage.load([Buffer(2 << 20)])
    assert head.free_bytes() == stage.free_bytes() == empty - (5 << 20)
    head.close()
    assert stage.free_bytes() == empty - (2 << 20)
    stage.close()


@pytest.fixture
def nvidia_calls(monkeypatch):
    """The names of the calls made to a stand-in for the driver of one Turing card."""
    cuda = pytest.importorskip("strata.device.cuda")
    calls, real = [], cuda.driver
    answers = {"cuDeviceGetAttribute": 7, "cuDeviceGetName": b"Turing\0"}

    class Driver:
        def __getattr__(self, name):
            def call(*arguments):
                calls.append(name)
                return real.CUresult.CUDA_SUCCESS, answers.get(name, 1)

            return call if name.startswith("cu") else getattr(real, name)

    monkeypatch.setattr(cuda, "driver", Driver())
    monkeypatch.setattr(host, "has_nvidia_driver", lambda: True)
    return calls


def test_a_card_that_is_present_has_its_own_target(nvidia_calls):
    assert [target_of(name).name for name in ("cuda:0", "cuda:1")] == ["nvidia-pascal", "nvidia"]


def test_a_cards_context_is_current_for_a_wait_and_is_released_last_and_once(nvidia_calls):
    device = open_device("cuda:0")
    nvidia_calls.clear()
    device.wait()
    device.close()
    device.close()
    waiting, closing = nvidia_calls[:2], nvidia_calls[2:]
    assert waiting == ["cuCtxSetCurrent", "cuStreamSynchronize"]
    assert closing == ["cuCtxSetCurrent", "cuMemFree", *["cuStreamDestroy"] * 3, "cuDevicePrimaryCtxRelease"]


def test_a_card_without_dp4a_is_never_the_default_and_is_refused_by_name(nvidia_calls, monkeypatch):
    assert choose("auto").name == "cuda:0"
    monkeypatch.setattr("strata.device.cuda.driver.cuDeviceGetAttribute", lambda *_: (0, 5))
    assert not choose("auto").name.startswith("cuda")
    with pytest.raises(StrataError, match=r"cuda:0 .* is too old"):
        open_device("cuda:0")


@pytest.mark.parametrize("error", ["LAUNCH_TIMEOUT", "ECC_UNCORRECTABLE", "ILLEGAL_ADDRESS", "INVALID_VALUE"])
def test_only_an_error_that_ruins_the_context_loses_a_card(nvidia_calls, monkeypatch, error):
    device = open_device("cuda:0")
    status = getattr(pytest.importorskip("cuda.bindings.driver").CUresult, f"CUDA_ERROR_{error}")
    monkeypatch.setattr("strata.device.cuda.driver.cuStreamSynchronize", lambda _: (status,))
    with pytest.raises(RuntimeError if error == "INVALID_VALUE" else DeviceLost, match=error):
        device.wait()
    device.close()


def test_a_gpu_prepares_no_plan_after_loading(monkeypatch):
    device = OpenClDevice("stand-in", sycl.find_devices("opencl", "cpu")[0], target_of("cpu:intel-gpu"))
    source, out = Buffer.holding(np.ones(1024, np.int32)), Buffer(128)
    plans = Plans(
        device,
        {
            n: [Launch(Kernel.of("bandwidth.read"), 1, 2, dict(source=source, out=out, num_words=256))]
            for n in (1, 2, 4)
        },
        0,
    )
    monkeypatch.setattr(device, "prepare", lambda launches: pytest.fail("a plan was prepared in mid-answer"))
    plans.replay(2)
    assert device.read(out, np.empty((2, 16), np.int32)).sum(axis=1).tolist() == [256, 256]
    device.close()


@pytest.mark.parametrize("form", FORMS)
def test_buffers_are_filled_piece_by_piece_and_do_not_overlap(form):
    pieces = [np.full(size, size % 251, np.uint8) for size in (1, 300, 70000)]
    buffers = [Buffer(70301, lambda: pieces), Buffer.holding(pieces[1]), Buffer.holding(pieces[0])]
    with opened(form) as device:
        device.max_buffer_bytes = 70500  # The second buffer then needs another arena.
        device.load(buffers)
        found = [device.read(buffer, np.empty(buffer.num_bytes, np.uint8)).tobytes() for buffer in buffers]
        assert found == [np.concatenate(pieces).tobytes(), pieces[1].tobytes(), pieces[0].tobytes()]
        with pytest.raises(StrataError, match="One buffer needs"):
            device.check_room([Buffer(1 << 20)], 0)
        with pytest.raises(StrataError, match="less 1,000,000,000 MiB in reserve"):
            device.check_room([Buffer(1)], 10**9)


@pytest.mark.parametrize("taken_mib", [0, 1])
def test_pinning_stops_once_another_program_has_taken_what_the_rest_needs(taken_mib):
    buffers = [Buffer(1 << 20, in_host=True) for _ in range(4)]

    def free_host_bytes():
        pinned_mib = sum(bool(buffer.address) for buffer in buffers)
        return (4 - pinned_mib - taken_mib * (pinned_mib >= 2)) << 20

    with opened(GPU_FORM) as device:
        device.max_buffer_bytes, device.free_host_bytes = 1 << 20, free_host_bytes
        device.check_room(buffers, 0)
        with pytest.raises(StrataError, match="1 MiB are now missing") if taken_mib else nullcontext():
            device.load(buffers)
    assert sum(bool(buffer.address) for buffer in buffers) == (2 if taken_mib else 4)


@pytest.mark.skipif("cpu:intel-gpu" not in FORMS, reason="needs the SYCL runtime")
def test_host_memory_is_taken_from_the_system_before_anything_is_written_to_it():
    with closing(open_device("cpu:intel-gpu")) as device:
        before = psutil.Process().memory_info().rss
        device.load([Buffer(256 << 20, in_host=True)])
        assert psutil.Process().memory_info().rss - before > 200 << 20


@pytest.mark.parametrize("form", OUTER_FORMS)
def test_a_long_copy_of_an_odd_size_comes_after_queued_work_and_before_later_work(form):
    values = np.random.default_rng(0).integers(2**31, size=9_500_003, dtype=np.int32)
    first, second = Buffer(values.nbytes + 8), Buffer(values.nbytes + 8)
    with opened(form) as device:
        device.load([first, second])
        device.write(first, np.zeros(len(values) + 2, np.int32))
        device.copy(second, first)
        device.write(second.at(4), values)
        device.copy(first, second)
        assert np.array_equal(device.read(first, np.empty(len(values) + 2, np.int32)), np.pad(values, 1))


def test_an_empty_buffer_has_an_address_within_an_allocation():
    full, empty = Buffer(1 << 16), Buffer(0)
    with opened("cpu") as device:
        device.load([full, empty])
    assert full.address <= empty.address < full.address + full.num_bytes


@pytest.mark.parametrize("form", OUTER_FORMS)
def test_a_copy_aside_follows_earlier_work_and_later_work_follows_it(form):
    values = np.random.default_rng(0).integers(256, size=24 << 20, dtype=np.uint8)
    chain = [Buffer.holding(values), Buffer(values.nbytes, in_host=True), Buffer(values.nbytes), Buffer(values.nbytes)]
    with opened(form) as device:
        device.load(chain)
        device.copy(chain[1], chain[0])
        device.copy_aside(chain[2], chain[1], values.nbytes)()
        device.copy(chain[3], chain[2])
        assert np.array_equal(device.read(chain[3], np.empty_like(values)), values)
