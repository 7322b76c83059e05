"""Settings of the whole process that libraries read: malloc's, the compile caches' and logging's. Imports no torch.

Returning freed pages to the kernel and faulting them in again costs half of a CPU step. And by default all nodes write
one compile cache in the user's home, which ends in "Stale file handle" on NFS, and stops the run if that is read-only.
"""

import ctypes
import fcntl
import logging
import os
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nexa_ds.errors import from_os_error
from nexa_ds.storage.scratch import cache_directory, can_write_in, temporary_cache_directory

_LIBC = ctypes.CDLL(None) if hasattr(ctypes.CDLL(None), "gnu_get_libc_version") else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# Huge pages; and no caches of small blocks, which keep freed tensors from merging and so grow the heap.
TUNABLES = "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_OWN_SCRIPTS = ("nexa", "__main__.py", "pretrain.py")
_FOLDERS = {
    "TRITON_CACHE_DIR": "triton",  # DeepSpeed keeps its autotuning tables there too
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",  # DeepSpeed's C++ and CUDA operators
}
_NODE_PREFIX = "nexa-node-"
# What Nexa has set in the environment. Like the process group that it describes, it lasts as long as the process.
_variables: dict[str, str] = {}


def before_importing_torch() -> None:
    """Set the environment variables that the libraries read as they load.

    glibc reads its tunables only when a process starts, so on a CPU host the command re-executes itself.
    """
    set_library_defaults()
    only_just_started = Path(sys.argv[0]).name in _OWN_SCRIPTS and "torch" not in sys.modules
    if only_just_started and "GLIBC_TUNABLES" not in os.environ and not Path("/proc/driver/nvidia").exists():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": TUNABLES})


def set_library_defaults() -> None:
    place_compile_caches()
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


def return_freed_pages() -> None:
    """Undo `keep_freed_pages`. glibc cannot go back to adapting its thresholds, so these are where that would end."""
    if _LIBC:
        for option, value in ((_M_MMAP_MAX, 2**16), (_M_MMAP_THRESHOLD, 2**25), (_M_TRIM_THRESHOLD, 2**26)):
            _LIBC.mallopt(option, value)


def place_compile_caches() -> None:
    """Point the compile caches at this node's folder, unless the user chose one that is writable.

    Call before importing torch or DeepSpeed.
    """
    name = _NODE_PREFIX + socket.gethostname()
    node = cache_directory() / name
    if not (can_write_in(node) and _has_flock(node)):
        node = temporary_cache_directory() / name
    for variable, folder in _FOLDERS.items():
        if not _is_users_choice(os.environ.get(variable, "")):
            os.environ[variable] = str(node.absolute() / folder)


def _is_users_choice(folder: str) -> bool:
    """Whether `folder` is writable, and neither Inductor's self-exported default nor inherited from Nexa."""
    path = Path(folder)
    is_default = path.name.startswith("torchinductor_") and path.parent == Path(tempfile.gettempdir())
    return bool(folder) and not is_default and not path.parent.name.startswith(_NODE_PREFIX) and can_write_in(path)


def _has_flock(folder: Path) -> bool:
    """Whether `flock` works here. Inductor and DeepSpeed lock their caches with it, and Cray DVS refuses it."""
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            fcntl.flock(trial, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


@contextmanager
def library_call(remember: bool = False) -> Iterator[None]:
    """Quieten the libraries, and raise Nexa's errors. With `remember`, Nexa's environment variables apply inside."""
    environment, disabled, excepthook = dict(os.environ), logging.root.manager.disable, sys.excepthook
    if remember:
        os.environ.update(_variables)
    try:
        with warnings.catch_warnings():
            if not os.environ.get("NEXA_VERBOSE"):
                logging.disable(max(disabled, logging.WARNING))
                warnings.simplefilter("ignore")
            yield
    except OSError as error:
        raise from_os_error(error) from error
    finally:
        logging.disable(disabled)
        sys.excepthook = excepthook  # torch.distributed replaces it
        changed = {name: value for name, value in os.environ.items() if environment.get(name) != value}
        if remember:
            _variables.update(changed)
        for name in changed:
            if name in environment:
                os.environ[name] = environment[name]
            else:
                del os.environ[name]
