"""Tune malloc to keep freed memory. Returning pages to the kernel and faulting them in costs half of a CPU step."""

import ctypes
import os
import sys
from pathlib import Path

from nexa_ds.cluster.caches import _place_compile_caches

_LIBC = ctypes.CDLL(None) if hasattr(ctypes.CDLL(None), "gnu_get_libc_version") else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# Huge pages; and no caches of small blocks, which keep freed tensors from merging and so grow the heap.
TUNABLES = "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_OWN_SCRIPTS = ("nexa", "__main__.py", "pretrain.py")


def before_importing_torch() -> None:
    """Set the environment variables that the libraries read as they load.

    glibc reads its tunables only when a process starts, so on a CPU host the command re-executes itself.
    """
    _set_library_defaults()
    only_just_started = Path(sys.argv[0]).name in _OWN_SCRIPTS and "torch" not in sys.modules
    if only_just_started and "GLIBC_TUNABLES" not in os.environ and not Path("/proc/driver/nvidia").exists():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": TUNABLES})


def _set_library_defaults() -> None:
    _place_compile_caches()
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "2048")
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")  # Triton's own default is TF32


def release_freed_pages() -> None:
    """Give freed memory back to the kernel now."""
    if _LIBC:
        _LIBC.malloc_trim(0)


def keep_freed_pages() -> None:
    """Keep freed memory from now on. Call it once the model is loaded, so that what loading freed goes back first."""
    release_freed_pages()
    if _LIBC:
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def _return_freed_pages() -> None:
    """Undo `keep_freed_pages`. glibc cannot go back to adapting its thresholds, so these are where that would end."""
    if _LIBC:
        for option, value in ((_M_MMAP_MAX, 2**16), (_M_MMAP_THRESHOLD, 2**25), (_M_TRIM_THRESHOLD, 2**26)):
            _LIBC.mallopt(option, value)
