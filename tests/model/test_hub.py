import hashlib
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from strata.errors import StrataError
from strata.model.files.gguf_reader import open_gguf
from strata.model.hub.locate import locate_folder, locate_model
from strata.model.hub.names import DRAFT_LAYER, VISION_TOWER, choose_companion, choose_gguf
from tests.support.gguf_bytes import gguf_file, shard
from tests.support.stand_in_hub import Sparse, stand_in_hub
from tests.support.tiny_hf_folder import write_hf_folder

GGUF_FILES = {
    "m-Q8_0.gguf": gguf_file(),
    "m-BF16.gguf": gguf_file(),
    "Q4_K_M/m-Q4_K_M-00001-of-00002.gguf": shard(0, 2, ["a"], 2),
    "Q4_K_M/m-Q4_K_M-00002-of-00002.gguf": shard(1, 2, ["b"], 2),
    "mmproj-F16.gguf": gguf_file(),
    "mtp-m-Q8_0.gguf": gguf_file(),
}
# The hub client reads its settings when it is imported, so each use of it gets a process.
LOCATE = """
import json, logging, sys
from strata.errors import StrataError
from strata.model.hub import locate

logging.basicConfig()
logging.getLogger("strata").setLevel("INFO")

def attempt(name):
    try:
        return str(getattr(locate, sys.argv[1])(name))
    except StrataError as error:
        return f"refused: {error}"

print(json.dumps([[attempt(name) for name in sys.argv[2:]], "huggingface_hub" in sys.modules]))
"""


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path / "cache"))
    with stand_in_hub(tmp_path, monkeypatch) as server:
        server.repos["owner/quants"] = GGUF_FILES
        yield server


def start_locating(*names, function="locate_model", stderr=None):
    return subprocess.Popen([sys.executable, "-c", LOCATE, function, *names], stdout=subprocess.PIPE, stderr=stderr)


def outcome(process):
    """What each name gave, and whether the hub client was imported."""
    return json.loads(process.communicate(timeout=120)[0])


def publish_hf_folder(hub, repo, folder, **settings):
    write_hf_folder(folder, **settings)
    hub.repos[repo] = {path.name: path.read_bytes() for path in folder.iterdir()} | {"training.bin": b"large"}


def test_a_local_file_is_used_as_it_is(tmp_path):
    (tmp_path / "blob").write_bytes(gguf_file())
    (tmp_path / "m.gguf").symlink_to("blob")
    assert locate_model("m.gguf") == locate_model(".") == tmp_path / "m.gguf"
    with pytest.raises(StrataError, match="names a file"):
        locate_folder("m.gguf")


def test_a_mistyped_path_never_reaches_the_hub(hub, tmp_path):
    (tmp_path / "here").mkdir()
    names = ["", "foo", "foo.gguf", "models/foo.gguf", "./a/b", "/a/b", "~/a/b", "a/b/c", "here/b", "here/b/c.gguf"]
    results, imported = outcome(start_locating(*names))
    assert all("does not exist" in result for result in results)
    assert not imported and not hub.requests


def test_a_folder_is_converted_once_and_again_when_it_changes(tmp_path):
    write_hf_folder(tmp_path / "tiny")
    first = locate_model("tiny")
    written = first.stat()
    assert open_gguf(first).tensors["output.weight"].type.name == "Q8_0"
    assert locate_model(str(tmp_path / "tiny")).stat().st_mtime_ns == written.st_mtime_ns
    content = first.read_bytes()
    write_hf_folder(tmp_path / "tiny", seed=1)
    assert locate_model("tiny").read_bytes() != content
    assert len(list((tmp_path / "cache").rglob("*.gguf"))) == 1


def test_racing_processes_get_one_whole_file(tmp_path):
    weights = write_hf_folder(tmp_path / "tiny")
    (path,) = {outcome(process)[0][0] for process in [start_locating("tiny") for _ in range(3)]}
    assert len(open_gguf(Path(path)).tensors) == len(weights)


def test_the_partial_file_of_a_killed_download_is_removed_and_that_of_a_running_one_stays(tmp_path):
    blobs, locks = (
        tmp_path / "hf/hub" / part for part in ("models--owner--quants/blobs", ".locks/models--owner--quants")
    )
    for folder in (blobs, locks):
        folder.mkdir(parents=True)
    for blob in ("killed", "running"):
        (blobs / f"{blob}.0123abcd.incomplete").write_bytes(b"GG")
    with FileLock(locks / "running.lock"):
        (found,), _ = outcome(start_locating("owner/quants:Q8_0"))
    assert found.endswith("m-Q8_0.gguf")
    assert [path.name for path in blobs.glob("*.incomplete")] == ["running.0123abcd.incomplete"]


def test_an_unwritable_cache_is_named(tmp_path):
    write_hf_folder(tmp_path / "tiny")
    (tmp_path / "cache").touch()
    with pytest.raises(StrataError, match="set STRATA_CACHE"):
        locate_model("tiny")


def test_names_are_fetched_once(hub, tmp_path):
    publish_hf_folder(hub, "owner/tiny", tmp_path / "source", num_files=2)
    hub.repos["owner/single"] = {name: GGUF_FILES[name] for name in GGUF_FILES if "Q8_0" in name or "mmproj" in name}
    expected = {
        "owner/tiny": "tiny-Q8_0.gguf",
        "owner/single": "m-Q8_0.gguf",
        "owner/quants:q4_k_m": "m-Q4_K_M-00001-of-00002.gguf",
        "owner/quants/Q4_K_M/m-Q4_K_M-00002-of-00002.gguf": "m-Q4_K_M-00001-of-00002.gguf",
        "owner/quants/mtp-m-Q8_0.gguf": "mtp-m-Q8_0.gguf",
    }
    paths, _ = outcome(start_locating(*expected))
    assert [Path(path).name for path in paths] == list(expected.values())
    assert [len(open_gguf(Path(path)).tensors) for path in paths] == [21, 0, 2, 2, 0]
    assert not [path for path in hub.requests if path.endswith(("training.bin", "F16.gguf"))]

    hub.requests.clear()
    assert outcome(start_locating(*expected)) == [paths, False]
    assert (locate_folder("owner/tiny") / "model-1.safetensors").exists()
    assert not hub.requests


def test_a_deleted_shard_is_fetched_again():
    (first,), _ = outcome(start_locating("owner/quants:Q4_K_M"))
    Path(first.replace("00001-of", "00002-of")).resolve().unlink()
    assert outcome(start_locating("owner/quants:Q4_K_M"))[0] == [first]
    assert list(open_gguf(Path(first)).tensors) == ["a", "b"]


def test_a_look_reads_a_finished_shard_here_and_the_download_leaves_no_header(hub):
    (first,), _ = outcome(start_locating("owner/quants:Q4_K_M"))
    Path(first.replace("00001-of", "00002-of")).resolve().unlink()
    hub.sent.clear()
    (preview,), _ = outcome(start_locating("owner/quants:Q4_K_M", function="preview_named"))
    assert "source='owner/quants/Q4_K_M/m-Q4_K_M-00001-of-00002.gguf'" in preview
    assert outcome(start_locating("owner/quants:Q4_K_M"))[0] == [first]
    second = "Q4_K_M/m-Q4_K_M-00002-of-00002.gguf"
    assert hub.sent == {second: len(GGUF_FILES[second])} and not list(Path("cache/models/headers").iterdir())


def test_offline_only_what_is_in_the_hub_cache_is_found(monkeypatch):
    fetched, _ = outcome(start_locating("owner/quants/m-Q8_0.gguf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (found, other), _ = outcome(start_locating("owner/quants:Q8_0", "owner/other"))
    assert [found] == fetched
    assert "the hub did not give it" in other


def test_refusals_come_before_any_weights(hub, tmp_path):
    publish_hf_folder(hub, "owner/bert", tmp_path / "source", model_type="bert")
    hub.repos |= {"owner/empty": {"README.md": b""}, "owner/gated": {"gated.gguf": b""}}
    hub.repos |= {"owner/portal": b"<html>Log in</html>", "owner/list": b"[]", "owner/object": b"{}"}
    causes = {
        **dict.fromkeys(("owner/portal", "owner/list", "owner/object"), "the hub did not give it"),
        "owner/quants": "3 models to choose from; name one:\n  owner/quants/Q4_K_M/m-Q4_K_M-00001-of-00002.gguf\n",
        "owner/quants:Q2_K": "no GGUF file for 'Q2_K'",
        "owner/quants/x.gguf": "no GGUF file for 'x.gguf'",
        "owner/absent": "neither a local path nor a model",
        "owner/empty": "neither a GGUF model nor",
        "owner/gated": "set HF_TOKEN",
        "owner/bert": "model type 'bert'",
    }
    for result, cause in zip(outcome(start_locating(*causes))[0], causes.values(), strict=True):
        assert cause in result
    assert "with safetensors" in outcome(start_locating("owner/quants:Q8_0", function="locate_folder"))[0][0]
    assert not [path for path in hub.requests if path.endswith((".safetensors", "Q8_0.gguf"))]


def test_a_tag_matches_a_whole_quantization_name():
    files = ["m-F16.gguf", "m-BF16.gguf", "m.Q4_K.gguf", "m.Q4_K_M.gguf", "m-IQ4_XS-00001-of-00002.gguf"]
    assert choose_gguf("o/r", files, "F16") == ["m-F16.gguf"]
    assert choose_gguf("o/r", files, "Q4_K") == ["m.Q4_K.gguf"]
    with pytest.raises(StrataError, match="lacks the shard m-IQ4_XS-00002"):
        choose_gguf("o/r", files, "IQ4_XS")


@pytest.mark.parametrize("companion", ["mtp-M-Q8_0.gguf", "dflash-M-Q8_0.gguf", "MTP/eagle3-M-Q8_0.gguf"])
def test_a_draft_file_is_never_taken_for_the_model(companion):
    assert choose_gguf("owner/repo", ["M-Q8_0.gguf", companion], "Q8_0") == ["M-Q8_0.gguf"]


def test_a_name_brings_the_best_companions_of_its_own_model():
    drafts = [f"MTP/mtp-{m}-{t}.gguf" for m in ("M-9B", "M-27B") for t in ("BF16", "Q8_0", "shared-Q8_0", "Q4_K_M")]
    files = [*drafts, "MTP/M-9B-Q8_0.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf", "M-27B.mmproj-BF16.gguf"]
    model = "UD-Q4_K_M/M-9B-UD-Q4_K_M-00001-of-00002.gguf"
    assert choose_companion(DRAFT_LAYER, files, model) == "MTP/mtp-M-9B-shared-Q8_0.gguf"
    assert choose_companion(DRAFT_LAYER, files, model, tag="bf16") == "MTP/mtp-M-9B-BF16.gguf"
    assert choose_companion(VISION_TOWER, files, model) == "mmproj-F16.gguf"
    assert choose_companion(DRAFT_LAYER, [model, "MTP/M-9B-Q8_0.gguf"], model) is None


def publish_large(hub, seed=0, num_bytes=8 << 20):
    content = np.random.default_rng(seed).bytes(num_bytes)
    hub.repos["owner/large"] = {"m.gguf": content}
    return content


def stop_at(hub, position, how=signal.SIGKILL):
    with hub.stalling_at(position) as stalled:
        process = start_locating("owner/large")
        assert stalled.wait(120)
        process.send_signal(how)
        process.communicate(timeout=120)


def partial_files():
    return list(Path("hf").rglob("*.incomplete"))


def test_kills_and_lost_connections_cost_under_5_percent_and_leave_nothing_behind(hub):
    content = publish_large(hub)
    points = np.sort(np.random.default_rng(1).integers(len(content), size=6)).tolist()
    for position, how in zip(points[::2], (signal.SIGKILL, signal.SIGINT, signal.SIGTERM), strict=True):
        stop_at(hub, position, how)
        assert len(partial_files()) == 1
        hub.cuts = [point for point in points[1::2] if point > position][:1]
    (path,), _ = outcome(start_locating("owner/large"))
    assert Path(path).read_bytes() == content and not hub.cuts
    assert len(content) <= hub.sent["m.gguf"] < 1.05 * len(content)
    assert Path(path).resolve().name == hashlib.sha256(content).hexdigest() and not partial_files()


def test_a_mirror_that_ignores_ranges_still_gives_the_file(hub):
    content, hub.has_ranges = publish_large(hub), False
    stop_at(hub, 3_000_001)
    assert Path(outcome(start_locating("owner/large"))[0][0]).read_bytes() == content


def test_a_damaged_partial_file_is_fetched_again(hub):
    content = publish_large(hub)
    stop_at(hub, 3_000_001)
    with partial_files()[0].open("r+b") as file:
        file.write(bytes(8))
    assert Path(outcome(start_locating("owner/large"))[0][0]).read_bytes() == content


def test_the_partial_file_of_an_older_version_is_removed(hub):
    publish_large(hub)
    stop_at(hub, 3_000_001)
    content = publish_large(hub, seed=1)
    assert Path(outcome(start_locating("owner/large"))[0][0]).read_bytes() == content
    assert not partial_files()


def test_bytes_that_lack_the_hubs_digest_are_refused_and_not_kept(hub, tmp_path):
    publish_large(hub, num_bytes=100_000)
    publish_hf_folder(hub, "owner/tiny", tmp_path / "source")
    hub.is_damaging = True
    assert all("arrived damaged" in result for result in outcome(start_locating("owner/large", "owner/tiny"))[0])
    assert not list(Path("hf").rglob("blobs/*"))


def test_a_file_larger_than_the_disk_is_refused_before_its_first_byte(hub):
    hub.repos["owner/large"] = {"m.gguf": Sparse(b"", 1 << 50)}
    assert "GB free; free some space, or set HF_HOME" in outcome(start_locating("owner/large"))[0][0]
    assert not hub.sent


def test_a_second_download_of_a_file_says_that_it_waits_and_fetches_nothing(hub):
    content = publish_large(hub)
    with hub.stalling_at(3_000_001) as stalled:
        first = start_locating("owner/large")
        assert stalled.wait(120)
        second = start_locating("owner/large", stderr=subprocess.PIPE)
        assert any(b"waiting for another process" in line for line in second.stderr)
    assert outcome(first) == outcome(second) and hub.sent["m.gguf"] < 1.05 * len(content)


def test_a_listed_name_cannot_lead_out_of_the_cache_or_write_on_the_terminal(hub):
    hub.repos["owner/large"] = dict.fromkeys(("../../../../m.gguf", "/m.gguf", "\x1b[2Jm.gguf"), gguf_file())
    assert "neither a GGUF model" in outcome(start_locating("owner/large"))[0][0]
