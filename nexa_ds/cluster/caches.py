"""Give each node its own folders for compiled kernels.

By default all nodes write one folder in the user's home, which ends in "Stale file handle" on NFS, and stops the run
if the home is read-only.
"""

import fcntl
import os
import socket
import tempfile
from pathlib import Path

from nexa_ds.scratch import _can_write_in, _temporary_cache_directory, cache_directory

_FOLDERS = {
    "TRITON_CACHE_DIR": "triton",  # DeepSpeed keeps its autotuning tables there too
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",  # DeepSpeed's C++ and CUDA operators
}
_NODE_PREFIX = "nexa-node-"


def _place_compile_caches() -> None:
    """Point the compile caches at this node's folder, unless the user chose one that is writable.

    Call before importing torch or DeepSpeed.
    """
    name = _NODE_PREFIX + socket.gethostname()
    node = cache_directory() / name
    if not (_can_write_in(node) and _has_flock(node)):
        node = _temporary_cache_directory() / name
    for variable, folder in _FOLDERS.items():
        if not _is_users_choice(os.environ.get(variable, "")):
            os.environ[variable] = str(node.absolute() / folder)


def _is_users_choice(folder: str) -> bool:
    """Whether `folder` is writable, and neither Inductor's self-exported default nor inherited from Nexa."""
    path = Path(folder)
    is_default = path.name.startswith("torchinductor_") and path.parent == Path(tempfile.gettempdir())
    return bool(folder) and not is_default and not path.parent.name.startswith(_NODE_PREFIX) and _can_write_in(path)


def _has_flock(folder: Path) -> bool:
    """Whether `flock` works here. Inductor and DeepSpeed lock their caches with it, and Cray DVS refuses it."""
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            fcntl.flock(trial, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
