"""Which vision tower to use, and how finely it sees."""

from dataclasses import dataclass
from pathlib import Path

from strata.errors import StrataError
from strata.options import check_options, option, whole

# The most that the models were trained with.
MAX_IMAGE_TOKENS = 16384
_MIN_TOKENS = 64
# The work grows with the square of the tokens. 4,096 hold a 2560 x 1600 screen, but would take a CPU minutes.
_ON_GPU, _ON_CPU = 4096, 1024


@dataclass(frozen=True)
class VisionOptions:
    """`mmproj` is the tower's file, or False for none. With None, one that is found beside the model is used.

    An image is resized to between the two numbers of tokens, each of which covers 32 by 32 pixels.
    """

    mmproj: Path | bool | None = option(
        None, "-mm --mmproj", "FILE", Path, "read images with this tower (one beside the model)", negation="--no-mmproj"
    )
    min_tokens: int | None = option(
        None, "--image-min-tokens", "N", whole(1, MAX_IMAGE_TOKENS), f"an image's fewest tokens ({_MIN_TOKENS})"
    )
    max_tokens: int | None = option(
        None, "--image-max-tokens", "N", whole(1, MAX_IMAGE_TOKENS), f"its most (GPU {_ON_GPU}, CPU {_ON_CPU})"
    )

    def __post_init__(self) -> None:
        check_options(self)
        if (self.min_tokens or 1) > (self.max_tokens or MAX_IMAGE_TOKENS):
            raise StrataError(
                f"--image-min-tokens {self.min_tokens} is above --image-max-tokens {self.max_tokens}. Change either."
            )

    def limits(self, is_gpu: bool) -> tuple[int, int]:
        """The fewest and the most tokens of an image. One that was given moves the other out of its way."""
        most = self.max_tokens or max(_ON_GPU if is_gpu else _ON_CPU, self.min_tokens or 0)
        return self.min_tokens or min(_MIN_TOKENS, most), most
