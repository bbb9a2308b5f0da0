"""Which tower a model gets, and what the planner counts for it."""

from dataclasses import replace

import numpy as np
import pytest

from strata.device.device import device_bytes
from strata.device.target import TARGETS
from strata.errors import StrataError
from strata.main.drafting import DraftOptions
from strata.main.placement import Placement, check_fit, plan_cluster
from strata.main.planner.cards import paper_cluster, parse_cards
from strata.main.planner.plan import make_plan
from strata.main.vision.choice import choose_vision
from strata.main.vision.options import VisionOptions
from strata.model.model import Model, open_model
from strata.model.synth.tower import FLASH_NEXT_TOWER, synthetic_tower
from strata.model.vision.layout import TowerLayout
from strata.model.vision.mmproj import Tower
from strata.worker.options import StageOptions
from tests.support.pictures import MODEL, SMALL_TOWER, write_tower

pytestmark = pytest.mark.quick


@pytest.fixture
def model(tmp_path):
    """In a folder for its quantization, as some repositories have it."""
    (tmp_path / "F32").mkdir()
    (tmp_path / "F32/model.gguf").write_bytes(MODEL.read_bytes())
    return open_model(str(tmp_path / "F32/model.gguf"))


def chosen(model, target="cpu-avx2", **options):
    return choose_vision(model, VisionOptions(**options), TARGETS[target])


def test_the_best_tower_near_the_model_is_used_with_no_flag(model, tmp_path, caplog):
    assert chosen(model) is None
    write_tower(tmp_path / "mmproj-A.gguf", replace(SMALL_TOWER, out_width=96), **{"general.name": "Another"})
    (tmp_path / "mmproj-B.gguf").write_bytes(b"half a download")
    assert chosen(model) is None and "tower of Another, not of qwen4exp-vision" in caplog.text
    for name, type_name in [("mmproj-F32", "F32"), ("model.mmproj-Q8_0", "Q8_0"), ("mmproj-BF16", "BF16")]:
        path = write_tower(tmp_path / f"{name}.gguf", type_name=type_name)
        assert chosen(model).tower.file.source == str(path)
    assert chosen(model, mmproj=False) is None


@pytest.mark.parametrize(
    ("target", "options", "limits"),
    [
        ("cpu-avx2", {}, (64, 1024)),
        ("intel-gpu", {}, (64, 4096)),
        ("cpu-avx2", {"min_tokens": 2048}, (2048, 2048)),
        ("nvidia", {"max_tokens": 32}, (32, 32)),
    ],
)
def test_a_limit_that_is_given_moves_the_other_out_of_its_way(model, tmp_path, target, options, limits):
    reader = chosen(model, target, mmproj=write_tower(tmp_path / "any.gguf"), **options).reader
    assert (reader.min_tokens, reader.max_tokens) == limits


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"general.name": "Qwen3.5-4B"}, "tower of Qwen3.5-4B, not of Qwen3.8-Flash-Next"),
        ({"clip.projector_type": "gemma3"}, "its projector is 'gemma3'"),
        ({"clip.vision.is_deepstack_layers": np.array([False, True])}, "deepstack"),
        ({"clip.vision.patch_size": 14}, "patches of 16"),
        ({"clip.vision.block_count": 1}, "has no tensor 'v.blk.1"),
        ({"clip.vision.block_count": 3}, "v.blk.2.attn_qkv.weight is missing"),
        ({"clip.vision.image_std": np.zeros(3, np.float32)}, "holds a zero"),
        ({"general.architecture": "llama"}, "not a vision tower"),
    ],
)
def test_a_tower_of_another_model_or_kind_is_refused(model, tmp_path, metadata, words):
    named = Model(replace(model.file, metadata={**model.file.metadata, "general.name": "Qwen3.8-Flash-Next"}))
    with pytest.raises(StrataError, match=words):
        chosen(named, mmproj=write_tower(tmp_path / "tower.gguf", **metadata))


@pytest.mark.parametrize(
    ("own", "same", "others"),
    [
        ("Qwen3.5-4B", ["Qwen35 4b Finetune", "qwen3_5_4b_8bit", "Qwen-4B", "Merged"], ["qwen3_4b", "qwen3_5_9b_it"]),
        ("Qwen3.5-0.8B", ["Qwen3_5_0_8B", "Qwen_Qwen3.5 0.8B"], ["Qwen3-0.8B", "Qwen3.5-8B"]),
        ("Qwen3.5-35B-A3B", ["Qwen35-35B-A3B-Base", "Qwen 35B"], ["Qwen3.6-35B-A3B", "Qwen3.5-27B"]),
    ],
)
def test_a_name_may_be_spelled_as_a_folder_was(model, own, same, others):
    def named(file, name):
        return replace(file, metadata={**file.metadata, "general.name": name})

    tower = Tower(named(synthetic_tower(SMALL_TOWER), own))
    for name in same:
        tower.check_fits(Model(named(model.file, name)))
    for name in others:
        with pytest.raises(StrataError, match="another release or size"):
            tower.check_fits(Model(named(model.file, name)))


def test_a_model_that_cannot_see_refuses_a_tower(tmp_path):
    with pytest.raises(StrataError, match="takes no images"):
        chosen(open_model("synth:llama-tiny"), mmproj=write_tower(tmp_path / "tower.gguf"))


def test_the_planner_counts_the_tower_and_gives_up_only_one_that_nobody_asked_for(model, tmp_path, caplog):
    def plan(mmproj, free_bytes=None):
        placement = Placement(stage=StageOptions(256, 1), vision=VisionOptions(mmproj))
        cluster = paper_cluster(parse_cards(["24:500"]), placement, 4)
        cluster = replace(cluster, head=replace(cluster.head, free_bytes=free_bytes or cluster.head.free_bytes))
        return plan_cluster(model, cluster, placement, DraftOptions())

    path = write_tower(tmp_path / "mmproj.gguf")
    blind, seeing = plan(False), plan(None)
    assert seeing.head_bytes - blind.head_bytes == seeing.vision.memory_bytes > path.stat().st_size
    assert blind.stages[0].room_bytes - seeing.stages[0].room_bytes == seeing.vision.memory_bytes
    assert plan(None, blind.head_bytes).vision is None and "no room for the vision tower" in caplog.text
    with pytest.raises(StrataError, match="and the vision tower need"):
        plan(path, blind.head_bytes)


def test_each_warning_comes_once_though_a_model_is_checked_first_and_planned_with_and_without_its_tower(
    model, tmp_path, caplog
):
    write_tower(tmp_path / "mmproj.gguf")
    for name in ("mmproj-cut.gguf", "mtp-cut.gguf"):
        (tmp_path / name).write_bytes(b"half a download")
    placement = Placement("cpu", num_local_workers=0, stage=StageOptions(10**6, 1))
    check_fit(model, placement, DraftOptions())
    assert not caplog.text
    cluster = paper_cluster(parse_cards(["24:500"]), placement, 4)
    blind = make_plan(model, cluster, placement.stage, DraftOptions(mtp=False))
    plan_cluster(
        model, replace(cluster, head=replace(cluster.head, free_bytes=blind.head_bytes)), placement, DraftOptions()
    )
    warnings = "is capped", "not reading images with", "not drafting with", "no room for the vision tower"
    assert [caplog.text.count(words) for words in warnings] == [1, 1, 1, 1]


def test_a_tower_that_nobody_asked_for_does_not_cost_an_agents_context(model, tmp_path):
    def plan(mmproj, free_bytes, **sizes):
        placement = Placement(stage=StageOptions(**sizes), vision=VisionOptions(mmproj))
        cluster = paper_cluster(parse_cards(["cpu:24:50"]), placement, 4)
        site, head = (replace(each, free_bytes=free_bytes, hop=None) for each in (*cluster.sites, cluster.head))
        return plan_cluster(model, replace(cluster, sites=(site,), head=head), placement, DraftOptions())

    model = Model(replace(model.file, metadata={**model.file.metadata, "qwen4exp.context_length": 16384}))
    path = write_tower(tmp_path / "mmproj.gguf")
    least = plan(path, 1 << 34, max_context=4096, num_slots=1, num_checkpoints=2, cache_tokens=0)
    free_bytes = least.head_bytes + least.stages[0].memory.device_bytes
    assert plan(path, free_bytes).config.max_context == 4096
    unasked = plan(None, free_bytes)
    assert (unasked.vision, unasked.config.max_context) == (None, 16384)


def test_a_quantized_tower_takes_less_memory_than_one_in_halves():
    def size(type_name):
        tower = Tower(synthetic_tower(replace(FLASH_NEXT_TOWER, table_side=1), type_name))
        return device_bytes(TowerLayout(tower, TARGETS["intel-gpu"], 64).buffers)

    assert size("Q8_0") < 0.8 * size("BF16")


def test_memory_grows_with_the_patches_and_not_their_square():
    tower = Tower(synthetic_tower(replace(FLASH_NEXT_TOWER, num_blocks=1)))
    layouts = (TowerLayout(tower, TARGETS["nvidia"], count) for count in (1024, 2048, 16384))
    small, medium, large = (sum(buffer.num_bytes for buffer in layout.buffers) for layout in layouts)
    assert large - small == 15 * (medium - small) < 1200 << 20
