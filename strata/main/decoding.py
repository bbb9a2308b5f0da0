"""How the engine schedules its work. No option here changes an answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DecodingOptions:
    """`pipeline_windows` is a mode: 1 overlaps the stages on short prompts too, and 2 also on windows, by betting.

    Requests wait `recovery_s` for a lost stage. Long text gets a checkpoint every `checkpoint_every` tokens.
    """

    pipeline_windows: int = 0
    max_queue: int = 64
    recovery_s: float = 120.0
    checkpoint_every: int = 8192
    log_state_hash: bool = False
    log_profile: bool = False
