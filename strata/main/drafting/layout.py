"""What the head and the draft layer put on the main device, worked out with no device."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

from strata.device.plan import Buffer, Kernel, buffers_of, kernels_of
from strata.device.target import Target
from strata.kernels.sizes import PAGE
from strata.main.drafting.chains import Chains
from strata.main.drafting.options import DraftOptions
from strata.main.drafting.vocabulary import DraftVocabulary
from strata.main.head import HeadLayout
from strata.model.architectures.builder import Builder
from strata.model.blocks.attention import Attention
from strata.model.blocks.hyper import fused
from strata.model.draft_file import build_draft_layer, find_draft_file, has_draft_layer, open_draft_file
from strata.model.files.recent_rows import RecentRows
from strata.model.model import Model
from strata.model.ops.kv_pages import Pages
from strata.model.ops.tiling import MAX_WINDOW, plan_widths
from strata.model.ops.workspace import Workspace
from strata.worker.expert_cache import ExpertCache, expert_blocks
from strata.worker.options import StageConfig
from strata.worker.states import SlotStates

_CHUNK_ROWS = 256


def resolve_draft_layer(model: Model, options: DraftOptions) -> DraftOptions:
    """The options with `mtp` settled: True for the model's own layer, a sidecar's path, or False."""
    if options.mtp is None and options.spec is None:
        return replace(options, mtp=has_draft_layer(model) or find_draft_file(model) or False)
    if not uses_draft_layer(model, options):
        return replace(options, mtp=False)
    source = open_draft_file(model, None if options.mtp is True else Path(str(options.mtp))).source
    return replace(options, mtp=source == model.file.source or Path(source))


def uses_draft_layer(model: Model, options: DraftOptions) -> bool:
    if options.mtp is None:
        return options.spec is None and has_draft_layer(model)
    return options.mtp is not False and options.max_layer_drafts > 0


class DraftLayout:
    """The draft layer's buffers and launches. Making one raises StrataError if the layer cannot be used.

    Every plan but the widest is a step, which takes a window of each slot and ends by setting up the next. The
    widest takes a chunk, and only stores what later steps attend to.
    """

    def __init__(self, model: Model, head: HeadLayout, stage: StageConfig, options: DraftOptions) -> None:
        file = open_draft_file(model, None if isinstance(options.mtp, bool | None) else Path(options.mtp))
        g, target, max_step_rows = model.geometry, head.work.target, MAX_WINDOW * stage.num_slots
        self.source, self.chunk_rows = file.source, max(_CHUNK_ROWS, 2 * max_step_rows)
        # The stages' pool, and a little more: pages begin at other positions here, and a slot also holds its drafts.
        cache_tokens = stage.usable_cache_tokens + PAGE * (2 * stage.num_slots + stage.num_checkpoints)
        sizes = stage.num_slots, stage.max_context, stage.num_checkpoints, cache_tokens
        pages = Pages(stage.kv_type, *sizes, sliding_window=options.mtp_window)
        build, self.work = Builder(file, g, target, pages), Workspace(target, g.row_width, self.chunk_rows)
        self.entry, layer, read = build_draft_layer(build)
        blocks = expert_blocks([layer])
        self.has_cache = bool(blocks) and target.is_gpu and options.cached_share < 1
        for block in blocks:
            block.drafted_slots = stage.num_slots
            if self.has_cache:
                ExpertCache([layer], int(options.cached_share * block.num_experts))

        prefix = f"blk.{g.num_layers}."
        embedding, output = (f"{prefix}nextn.{name}.weight" for name in ("embed_tokens", "shared_head_head"))
        self.embedding, self.recent_embeddings = model.embedding, model.recent_embeddings
        if embedding in file.tensors:
            self.embedding = build.tensors.get(embedding, g.vocab_size, g.width)
            self.recent_embeddings = RecentRows(self.embedding)
        name = next(name for name in (output, "output.weight", "token_embd.weight") if name in file.tensors)
        matrix, shared = build.tensors.matrix(name, g.vocab_size, g.width), None if name == output else head.output
        self.vocabulary = DraftVocabulary(build, read, self.embedding, matrix, shared, self.work, max_step_rows)
        self.chains = Chains(self.entry, self.vocabulary, self.work, stage.num_slots)

        self.launches = {
            width: [
                *self.entry.launches(self.work, width),
                *fused(chain(layer.launches(self.work, width), self.vocabulary.launches(width))),
                *self.chains.launches(),
            ]
            for width in plan_widths(max_step_rows)
        }
        (attention,) = (block for block in layer.blocks if isinstance(block, Attention))
        self.launches[self.chunk_rows] = [
            *self.entry.launches(self.work, self.chunk_rows),
            *attention.remember(self.work, self.chunk_rows),
        ]
        self.file, self.layer = file, layer
        self.states = SlotStates([layer], pages, self.work)
        self.buffers = list(dict.fromkeys([*buffers_of(chain(*self.launches.values())), *self.states.buffers]))


def head_buffers(model: Model, target: Target, stage: StageConfig, options: DraftOptions) -> set[Buffer]:
    """Exactly what the head and the draft layer allocate, in host memory too. Raises StrataError for a bad layer."""
    return _contents(model, target, stage, options)[0]


def head_kernels(model: Model, target: Target, stage: StageConfig, options: DraftOptions) -> list[Kernel]:
    return _contents(model, target, stage, options)[1]


def _contents(
    model: Model, target: Target, stage: StageConfig, options: DraftOptions
) -> tuple[set[Buffer], list[Kernel]]:
    head = HeadLayout(model, target, stage.num_slots)
    launches, buffers = list(chain(*head.launches.values())), []
    if uses_draft_layer(model, options):
        draft = DraftLayout(model, head, stage, options)
        launches, buffers = [*launches, *chain(*draft.launches.values())], draft.buffers
    return {*buffers_of(launches), *buffers}, kernels_of(launches)
