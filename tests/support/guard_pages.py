"""Makes a read just before a buffer end the process, which it otherwise does only where the heap happens to begin."""

import ctypes
import mmap


def guard_buffers(patch):
    """Each buffer that the SYCL CPU device allocates from now on gets a page before it that cannot be read."""
    from strata.device.sycl_cpu import CpuDevice

    protect, allocate, close, guards = ctypes.CDLL(None).mprotect, CpuDevice._allocate, CpuDevice.close, {}
    protect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int

    def guarded(device, num_bytes):
        page = -(-allocate(device, num_bytes + 2 * mmap.PAGESIZE) // mmap.PAGESIZE) * mmap.PAGESIZE
        assert protect(page, mmap.PAGESIZE, 0) == 0
        guards.setdefault(device, []).append(page)
        return page + mmap.PAGESIZE

    def unguard_and_close(device):
        for page in guards.pop(device, ()):
            protect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
        close(device)

    patch.setattr("strata.device.device._ARENA_BYTES", 1)
    patch.setattr(CpuDevice, "_allocate", guarded)
    patch.setattr(CpuDevice, "close", unguard_and_close)
