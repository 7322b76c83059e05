"""Run a `nexa` command in a process of its own, forked from a server that has imported the libraries.

Importing takes most of a short command's time. Any test of how a process starts uses a new interpreter.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from nexa_ds.cli import main

_SLOW_TO_START = ("pretrain", "export", "eval", "generate", "experts", "verify")
_READ_ON_IMPORT = (
    "HF_HOME",
    "HF_HUB_OFFLINE",
    "HF_ENDPOINT",
    "PYTHONPATH",
    "NEXA_VERBOSE",
    "OMP_NUM_THREADS",
    "TMPDIR",
)
_USUAL = list(map(os.environ.get, _READ_ON_IMPORT))


def can_fork(arguments):
    is_on_cpu = os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not Path("/proc/driver/nvidia").exists()
    is_usual = list(map(os.environ.get, _READ_ON_IMPORT)) == _USUAL
    return is_on_cpu and is_usual and bool(arguments) and arguments[0] in _SLOW_TO_START


def run_forked(arguments, cwd, timeout):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded"])
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("out", "err")]
        child = context.Process(target=_command, args=(arguments, cwd or os.getcwd(), dict(os.environ), outputs))
        child.start()
        child.join(timeout)
        child.kill()
        return subprocess.CompletedProcess(arguments, child.exitcode, *(path.read_text() for path in outputs))


def _command(arguments, cwd, environment, outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["nexa", *arguments]
    main(arguments)
