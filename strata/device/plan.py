"""A plan is a fixed list of launches over buffers. It can be described, sized and compiled with no device at hand."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Kernel:
    """`name` is a function of `strata.kernels`, such as "matrix.product", which makes the kernel from `options`.

    A bundle is named after its parts: it runs several kernels, each on its own groups, in one launch.
    """

    name: str
    options: tuple[tuple[str, int | str], ...]
    bundled: tuple["Kernel", ...] = ()

    @classmethod
    def of(cls, name: str, **options: int | str) -> "Kernel":
        return cls(name, tuple(options.items()))

    @classmethod
    def bundle(cls, parts: Sequence["Kernel"]) -> "Kernel":
        return (
            cls("+".join(dict.fromkeys(part.name for part in parts)), (), tuple(parts)) if len(parts) > 1 else parts[0]
        )

    @property
    def parts(self) -> tuple["Kernel", ...]:
        return self.bundled or (self,)

    @property
    def entry(self) -> str:
        """The compiled function's name."""
        return "strata_" + self.name.replace(".", "_").replace("+", "_")

    def __str__(self) -> str:
        return " + ".join(f"{p.name}({', '.join(f'{key}={value}' for key, value in p.options)})" for p in self.parts)


@dataclass(eq=False)
class Buffer:
    """Device memory. `contents` yields its first bytes piece by piece, and `address` is set on allocation.

    Kernels reach one that is `in_host` in the same way, though it lies in host memory.
    """

    num_bytes: int
    contents: Callable[[], Iterable[np.ndarray]] | None = None
    address: int = 0
    in_host: bool = False

    @classmethod
    def holding(cls, array: np.ndarray) -> "Buffer":
        return cls(array.nbytes, lambda: [array])

    def at(self, offset_bytes: int) -> "Place":
        return Place(self, offset_bytes)


@dataclass(frozen=True)
class Place:
    """A position within a buffer."""

    buffer: Buffer
    offset_bytes: int

    @property
    def address(self) -> int:
        assert self.buffer.address, "the buffer is not allocated"
        return self.buffer.address + self.offset_bytes

    def at(self, offset_bytes: int) -> "Place":
        return Place(self.buffer, self.offset_bytes + offset_bytes)


Argument = Buffer | Place | int | float


@dataclass(frozen=True)
class Launch:
    """`num_groups` groups of `num_teams` teams. Integers and floats are passed as 32 bits."""

    kernel: Kernel
    num_groups: int
    num_teams: int
    arguments: tuple[Argument, ...]


def bundled(launches: Sequence[Launch]) -> Launch:
    """For a GPU, one launch that does the work of several. They must be independent, and take any number of teams."""
    *leading, last = parts = sorted(launches, key=lambda launch: str(launch.kernel))
    arguments = [argument for launch in leading for argument in (*launch.arguments, launch.num_groups)]
    return Launch(
        Kernel.bundle([launch.kernel for launch in parts]),
        sum(launch.num_groups for launch in parts),
        max(launch.num_teams for launch in parts),
        (*arguments, *last.arguments),
    )


def kernels_of(launches: Iterable[Launch]) -> list[Kernel]:
    return list(dict.fromkeys(launch.kernel for launch in launches))


def buffers_of(launches: Iterable[Launch]) -> list[Buffer]:
    """Every buffer that the launches touch, in order of first use."""
    arguments = (a.buffer if isinstance(a, Place) else a for launch in launches for a in launch.arguments)
    return list(dict.fromkeys(argument for argument in arguments if isinstance(argument, Buffer)))


def argument_words(launch: Launch) -> np.ndarray:
    """The arguments as a device takes them, each in the low bytes of a uint64."""

    def word(argument: Argument) -> int:
        if isinstance(argument, Buffer | Place):
            assert argument.address, "the buffer is not allocated"
            return argument.address
        return int((np.float32 if isinstance(argument, float) else np.int32)(argument).view(np.uint32))

    return np.array([word(argument) for argument in launch.arguments], np.uint64)
