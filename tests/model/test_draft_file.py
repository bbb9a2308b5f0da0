"""The ways a draft layer ships, and the files that are refused as one."""

import numpy as np
import pytest

from strata.device.target import TARGETS
from strata.errors import StrataError
from strata.main.drafting import DraftOptions, head_kernels
from strata.model.draft_file import find_draft_file, open_draft_file
from strata.model.files.gguf_reader import open_gguf
from strata.model.files.gguf_writer import write_gguf
from strata.model.model import Model
from strata.model.synth.presets import synthetic_model
from strata.worker.options import StageConfig
from tests.support.drafts import changed, head_bytes

PLAIN, INSIDE = (Model(synthetic_model(f"flash-tiny,mtp={mtp}")) for mtp in (0, 1))
ENDS = "token_embd.weight", "output.weight"


def sidecar(spec="flash-tiny", kept=ENDS):
    file = synthetic_model(f"{spec},mtp=1")
    prefix = f"blk.{file.metadata['qwen4exp.block_count'] - 1}."
    return changed(file, tensors={name: None for name in file.tensors if not (name.startswith(prefix) or name in kept)})


def renamed(file, old, new):
    names = [name for name in file.tensors if name.startswith(old)]
    return changed(file, tensors=dict.fromkeys(names) | {n.replace(old, new): file.tensors[n] for n in names})


def written(file, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_gguf(file, path)
    return path


def contents(model, path):
    tensors = open_draft_file(model, path).tensors
    return {name: (t.type, t.shape, t.read_rows(0, t.num_rows).tobytes()) for name, t in tensors.items()}


def test_every_way_of_shipping_the_layer_gives_the_same_tensors(tmp_path):
    expected = contents(INSIDE, None)
    assert len(expected) == 34
    shared, older = sidecar(kept=()), renamed(sidecar(), "blk.4.nextn.hc_head_", "output_hc_")
    for index, file in enumerate((sidecar(), shared, older)):
        path = written(file, tmp_path / f"{index}.gguf")
        assert contents(PLAIN, path) == expected
        assert count_bytes(PLAIN, mtp=path) == count_bytes(INSIDE)
    written(shared, tmp_path / "MTP" / "mtp-tiny.gguf")
    assert contents(Model(open_gguf(written(PLAIN.file, tmp_path / "tiny.gguf"))), None) == expected
    assert contents(PLAIN, tmp_path / "MTP") == expected


@pytest.mark.parametrize(
    "place", ["Q4/mtp-a.gguf", "Q4/MTP/mtp-a.gguf", "MTP/mtp-a.gguf", "mtp/A-MTP.GGUF", "mtp-a.gguf"]
)
@pytest.mark.parametrize("layout", ["plain", "hub snapshot", "linked model"])
def test_a_sidecar_near_the_model_is_found(tmp_path, place, layout):
    repository = tmp_path / "snapshots" / "[commit]"
    paths = [written(PLAIN.file, repository / "Q4" / "tiny.gguf"), written(sidecar(kept=()), repository / place)]
    if layout == "hub snapshot":
        (tmp_path / "blobs").mkdir()
        for index, path in enumerate(paths):
            path.symlink_to(path.rename(tmp_path / "blobs" / str(index)))
    if layout == "linked model":
        (tmp_path / "snapshots" / "link.gguf").symlink_to(paths[0])
        paths[0] = tmp_path / "snapshots" / "link.gguf"
    model = Model(open_gguf(paths[0]))
    assert find_draft_file(model) == paths[1]
    assert open_draft_file(model, None).source == str(paths[1])


def test_sidecars_that_do_not_fit_are_passed_over_and_the_best_of_the_rest_is_chosen(tmp_path, caplog):
    model = Model(open_gguf(written(PLAIN.file, tmp_path / "Q4" / "tiny.gguf")))
    assert find_draft_file(model) is find_draft_file(PLAIN) is None
    written(sidecar("flash-tiny,seed=1"), tmp_path / "Q4" / "mtp-other.gguf")
    written(changed(sidecar(), tensors={"blk.4.nextn.enorm.weight": None}), tmp_path / "Q4" / "mtp-lacking.gguf")
    (tmp_path / "Q4" / "mtp-cut.gguf").write_bytes(b"GGUF\3")
    (tmp_path / "Q4" / "mtp-dangling.gguf").symlink_to("nowhere")
    (tmp_path / "Q4" / "mtp-folder.gguf").mkdir()
    assert find_draft_file(model) is None
    assert all(f"mtp-{name}.gguf" in caplog.text for name in ("other", "lacking", "cut", "dangling", "folder"))
    with pytest.raises(StrataError, match="none fits"):
        open_draft_file(model, None)

    for kind in ("BF16", "Q4_0", "Q8_0"):
        written(sidecar(f"flash-tiny,type={kind}", kept=()), tmp_path / "MTP" / f"mtp-{kind}.gguf")
    assert find_draft_file(model).name == "mtp-Q8_0.gguf"
    named = changed(sidecar("flash-tiny,type=Q4_0", kept=()), {"general.name": model.name})
    assert written(named, tmp_path / "MTP" / "mtp-named.gguf") == find_draft_file(model)


@pytest.mark.parametrize("block_size", [0, 4])
def test_a_layer_with_no_block_size_attends_densely(tmp_path, block_size):
    file = changed(sidecar(), {"qwen4exp.attention.compress_ratios": np.array([0, 0, 0, 4, block_size])})
    options = DraftOptions(mtp=written(file, tmp_path / "mtp.gguf"))
    kernels = head_kernels(PLAIN, TARGETS["cpu-avx2"], StageConfig(), options)
    assert any(kernel.name.startswith("attention.indexer.") for kernel in kernels) == bool(block_size)


def count_bytes(model, **options):
    return head_bytes(model, TARGETS["nvidia"], StageConfig(), DraftOptions(**options))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: renamed(sidecar(), "blk.4.", "mtp."), r"mtp\.\* tensor names.*blk\.4"),
        (lambda: PLAIN.file, "holds no draft layer"),
        (lambda: sidecar("flash-tiny,layers=8"), "another model: its num_layers is 8, not 4"),
        (lambda: sidecar("flash-tiny,width=512", kept=()), "another model: its width is 512, not 256"),
        (lambda: sidecar("flash-tiny,vocab=600", kept=()), "another model: it has another vocabulary"),
        (lambda: sidecar("flash-tiny,seed=1"), "another model: it has other embeddings"),
        (lambda: changed(sidecar(), {"general.architecture": "qwen35"}), "another model: its architecture is 'qwen35'"),
        (lambda: changed(sidecar(), tensors={"blk.4.nextn.enorm.weight": None}), "enorm.weight is missing"),
        (lambda: changed(sidecar(), tensors={"blk.4.attn_q.scale": PLAIN.embedding}), "no tensor 'blk.4.attn_q.scale'"),
    ],
)
def test_a_wrong_sidecar_is_refused(tmp_path, make, message):
    with pytest.raises(StrataError, match=message):
        count_bytes(PLAIN, mtp=written(make(), tmp_path / "mtp.gguf"))


def test_a_layer_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(StrataError, match=r"no draft layer inside.*0 files named mtp-\*\.gguf"):
        count_bytes(Model(open_gguf(written(PLAIN.file, tmp_path / "tiny.gguf"))), mtp=True)
    with pytest.raises(StrataError, match="does not exist"):
        count_bytes(PLAIN, mtp=tmp_path / "absent.gguf")
    with pytest.raises(StrataError, match="llama model has no draft layer"):
        count_bytes(Model(synthetic_model("llama-tiny")), mtp=True)


def test_a_layer_inside_is_used_unless_spec_is_given_and_shares_the_output_matrix():
    model = Model(synthetic_model("flash-next,layers=4,mtp=1"))
    without = count_bytes(model, mtp=False)
    assert count_bytes(model, spec=2) == count_bytes(model, spec=0, mtp=True) == without
    weights = sum(tensor.num_bytes for name, tensor in model.file.tensors.items() if name.startswith("blk.4."))
    assert 0 < count_bytes(model) - without - weights < model.file.tensors["output.weight"].num_bytes / 3
