"""What the user asks of a stage and of a worker, and the sizes that a stage is then built with."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from strata.device.target import Target
from strata.kernels.attention.sizes import CELL_BYTES
from strata.link.address import DEFAULT_PORT, Address
from strata.options import MAX_CONTEXT, check_options, one_of, option, real, switch, whole

_RESERVE_MIB = 700
# Intel's driver does not refuse what overfills a card. It spills to host memory, and can lock the PC.
ARC_RESERVE_MIB = 1500
# The most that fitting to memory chooses.
FITTED_SLOTS, FITTED_CHECKPOINTS = 4, 32
_LOOPBACK = "127.0.0.1"

# The sizes of which a worker must have at least as much as the main process.
LIMITS = "max_context", "num_slots", "num_checkpoints", "cache_tokens"


@dataclass(frozen=True)
class StageConfig:
    """The sizes of a stage, with nothing left open. The defaults are the least that fitting to memory comes down to.

    `prefill` is the most rows in one pass; a longer batch takes several. The slots share one KV cache of `max_context`
    plus `cache_tokens` positions. A GPU holds `kv_resident` of them, or all if that is 0, and host memory the rest.
    The stage leaves `reserve_mib` of its device free, and takes at most `budget_bytes` if that is not 0. With
    `mmap_experts` it may leave experts in host memory, and a GPU does so with those beyond `expert_cache_mib`.
    """

    max_context: int = 4096
    num_slots: int = 1
    prefill: int = 512
    kv_type: str = "fp16"
    reserve_mib: int = 0
    num_checkpoints: int = 2
    cache_tokens: int = 0
    kv_resident: int = 0
    mmap_experts: bool = False
    expert_cache_mib: int | None = None
    budget_bytes: int = 0

    @property
    def max_rows(self) -> int:
        return min(self.prefill, self.num_slots * self.max_context)

    @property
    def usable_cache_tokens(self) -> int:
        """`cache_tokens`, or as many of them as the other slots and the checkpoints could ever hold."""
        return min(self.cache_tokens, (self.num_slots - 1 + self.num_checkpoints) * self.max_context)

    def may_cache_experts(self, target: Target) -> bool:
        return target.is_gpu and (self.mmap_experts or self.expert_cache_mib is not None)

    def resized(self, sizes: Mapping[str, Any]) -> "StageConfig":
        return replace(self, **sizes)

    def as_planned(self, budget_bytes: int) -> "StageConfig":
        """For a stage whose plan has kept the whole reserve free, and gives it `budget_bytes`.

        The driver and other programs have drawn on the reserve since, so the stage insists on half of it.
        """
        return replace(self, budget_bytes=budget_bytes, reserve_mib=self.reserve_mib // 2)


def _prefill(text: str) -> int | None:
    return None if text == "auto" else max(whole(0, 16384)(text), 1)


@dataclass(frozen=True)
class StageOptions:
    """The sizes of every stage. Those left as None are fitted to the model and to the devices' memory."""

    max_context: int | None = option(
        None, "--max-context", "N", whole(1, MAX_CONTEXT), "prompt plus answer (the trained length, as memory allows)"
    )
    num_slots: int | None = option(
        None, "--batch", "N", whole(1, 1024), f"sequences at once ({FITTED_SLOTS}, as memory allows)"
    )
    prefill: int | None = option(None, "--prefill", "N", _prefill, "tokens in a prompt chunk (auto: 512 to 8192)")
    kv_type: str | None = option(
        None, "--kv", "TYPE", one_of(CELL_BYTES), f"of the KV cache: {', '.join(CELL_BYTES)} ({StageConfig.kv_type})"
    )
    reserve_mib: int | None = option(
        None,
        "--vram-reserve-mib",
        "N",
        whole(0),
        f"device memory to leave free ({_RESERVE_MIB}, and {ARC_RESERVE_MIB} on an Intel GPU)",
    )
    num_checkpoints: int | None = option(
        None,
        "--prompt-cache",
        "N",
        whole(0, 1024),
        f"prefix cache checkpoints ({FITTED_CHECKPOINTS}, as memory allows)",
    )
    cache_tokens: int | None = option(
        None,
        "--prompt-cache-tokens",
        "N",
        whole(0),
        "KV cache beyond one full context, for other slots and checkpoints (as memory allows)",
    )
    kv_resident: int | None = option(
        None, "--kv-resident", "N", whole(0), "positions of the KV cache on a GPU; the rest is in host memory (0: all)"
    )
    mmap_experts: bool = switch("--mmap-experts", "keep the experts that do not fit in host memory, and not refuse")
    expert_cache_mib: int | None = option(
        None, "--expert-cache-mib", "N", whole(0), "the most that a stage's experts take on a GPU (all that is free)"
    )
    stream_experts: bool = switch("--stream-experts", "changes nothing: weights always load through a small buffer")
    budget_bytes: int | None = option(None, "--budget-bytes", "N", whole(0, 2**60), None)

    def __post_init__(self) -> None:
        check_options(self)

    @classmethod
    def of(cls, config: StageConfig) -> "StageOptions":
        """Options that leave nothing of `config` open."""
        return cls(**vars(config))

    @property
    def given(self) -> dict[str, Any]:
        """The fields of a `StageConfig` that these options fix."""
        values = {each.name: getattr(self, each.name) for each in fields(StageConfig)}
        return {name: value for name, value in values.items() if value is not None}

    def full_context(self, trained_context: int) -> int:
        return min(self.max_context or trained_context, trained_context)

    def reserve_mib_on(self, target: Target) -> int:
        if self.reserve_mib is not None:
            return self.reserve_mib
        return ARC_RESERVE_MIB if target.is_arc else _RESERVE_MIB

    def over(self, config: StageConfig) -> StageConfig:
        return replace(config, **self.given)


@dataclass(frozen=True)
class DaemonOptions:
    host: str | None = option(
        None, "--host", "HOST", str, f"the address to listen on ({_LOOPBACK}; with no MODEL, all)"
    )
    port: int = option(DEFAULT_PORT, "--port --stage-worker", "PORT", whole(0, 65535), "0 picks a free one")
    health_port: int | None = option(None, "--health-port", "PORT", whole(0, 65535), "serve gRPC health, without TLS")
    is_insecure: bool = switch("--insecure", "listen beyond loopback without credentials")
    drain_s: float = option(20.0, "--drain-timeout", "S", real(0), "seconds to go on after SIGTERM")
    layer_cache_gib: float = option(
        128.0, "--layer-cache-gib", "N", real(0), "the most disk for layers that it is sent or fetches"
    )

    @property
    def address(self) -> Address:
        return Address(_LOOPBACK if self.host is None else self.host.removeprefix("[").removesuffix("]"), self.port)


@dataclass(frozen=True)
class LayerRange:
    begin: int | None = option(None, "--stage-begin", "K", whole(0), "the first layer (0)")
    end: int | None = option(None, "--stage-end", "K2", whole(1), "the layer after the last (the model's end)")


def model_operand(default: Any, note: str = "") -> Any:
    return option(
        default, "", "MODEL", str, f"a GGUF file (any shard), a Hugging Face name or folder, or synth:NAME{note}"
    )


def device_option(note: str = "") -> Any:
    return option("auto", "--device", "DEVICE", str, f"cpu, level_zero:N, opencl:N or cuda:N{note}")
