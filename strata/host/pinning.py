"""Pinning a CPU stage's threads to cores, on any system."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from strata import host

_placed_threads: set[int] = set()


@contextmanager
def on_first_core(num_threads: int) -> Iterator[None]:
    """Pin the calling thread, for the block, to the core that `give_cores` hands out last.

    Threads are pinned only if there is one for every core that the caller may use. With fewer, as under a CPU quota,
    the machine is shared, and each of its users would crowd onto the same first cores.
    """
    cores = host.own_cores()
    if len(cores) != num_threads:
        yield
        return
    _pin(0, [min(cores)])
    try:
        yield
    finally:
        _pin(0, cores)


def give_cores(thread_ids: Sequence[int]) -> None:
    """Pin each thread that is not one of Python's to a core of its own, for good. As above, there must be one for each.

    Left alone, the scheduler often wakes two busy threads on one core, and takes milliseconds to part them.
    """
    new = set(thread_ids) - _placed_threads - {0, threading.get_native_id()}
    if new and len(cores := sorted(host.own_cores())) == len(thread_ids):
        for thread_id in new - {thread.native_id for thread in threading.enumerate()}:
            _placed_threads.add(thread_id)
            _pin(thread_id, [cores[len(_placed_threads) % len(cores)]])


def _pin(thread_id: int, cores: Iterable[int]) -> None:
    # Pinning is only for speed, and a container may lose a core at any moment.
    with suppress(OSError):
        host.pin_thread(thread_id, cores)
