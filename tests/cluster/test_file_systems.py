"""Locks and caches on the file systems that clusters have."""

import errno
import fcntl
import os
import socket
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import NEXA, log, needs_testbed, run

from nexa_ds.cluster.environment import place_compile_caches
from nexa_ds.errors import InputError
from nexa_ds.storage.locks import exclusive
from nexa_ds.storage.scratch import cache_directory

CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


def refuse(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def is_free(path, call):
    """To another process, which locks with `call`."""
    program = (
        f"from fcntl import *\ntry: {call}(open({str(path)!r}, 'a'), LOCK_EX | LOCK_NB)\nexcept OSError: print('held')"
    )
    return not run(sys.executable, "-S", "-c", program).stdout


@pytest.mark.parametrize("flock", [fcntl.flock, lambda *_: None, refuse], ids=["local", "GPFS", "DVS"])
def test_a_lock_holds_whatever_flock_does(tmp_path, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    with exclusive(tmp_path):
        with pytest.raises(InputError, match=f"in use .* {os.getpid()} on"), exclusive(tmp_path):
            pass
        assert not is_free(tmp_path / ".lock", "lockf")  # though a second descriptor of the file has just closed
    assert is_free(tmp_path / ".lock", "lockf")


def test_a_file_system_without_locks_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    with pytest.raises(InputError, match="without locks"), exclusive(tmp_path):
        pass


def test_a_restart_in_place_drops_the_lock(tmp_path):
    take = "import os, sys, pathlib, nexa_ds.storage.locks as f; "
    take += "held = f.exclusive(pathlib.Path(sys.argv[1])); held.__enter__()"
    run(
        sys.executable,
        "-c",
        f"{take}; os.execv(sys.executable, [sys.executable, '-c', {take!r}, sys.argv[1]])",
        tmp_path,
    )


def test_each_node_has_its_own_compile_caches(tmp_path, monkeypatch):
    def folders_on(host):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        place_compile_caches()
        return [Path(os.environ[name]) for name in CACHES]

    for name in CACHES:
        monkeypatch.setenv(name, "")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torchinductor_me"))  # Inductor's own default
    first, second = folders_on("node1"), folders_on("node2")  # the second inherits the first's variables
    assert len({*first, *second}) == 6 and folders_on("node1") == first
    assert all(folder.is_relative_to(cache_directory()) for folder in first)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "mine"))
    monkeypatch.setattr(fcntl, "flock", refuse)
    mine, inductor, _ = folders_on("node1")
    assert mine == tmp_path / "mine" and inductor.is_relative_to(tmp_path / f"nexa-cache-{os.getuid()}")


def test_a_cache_that_cannot_be_written_gives_way_to_a_private_one(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NEXA_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    private = cache_directory()
    assert private.parent == tmp_path and cache_directory() == private
    private.chmod(0o777)
    assert cache_directory() != private


@pytest.mark.slow
@needs_testbed
def test_a_read_only_home_does_not_stop_a_compiled_run_on_the_built_in_corpus(config, tmp_path):
    for name in ("home", "tmp"):
        (tmp_path / name).mkdir()
    env = dict.fromkeys((*CACHES, "NEXA_CACHE", "XDG_CACHE_HOME"), "")
    env |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}
    read_only = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs -o ro tmpfs "$HOME"; exec "$@"', "-"]
    flags = ["--config", config, "--out", tmp_path / "run", "--stop-after", 1, "--set", "nexa.compile=true"]
    assert "compile   on" in run(*read_only, *NEXA, "pretrain", *flags, env=env).stdout
    assert log(tmp_path / "run") and any((tmp_path / "tmp").glob("nexa-cache-*/*/inductor/*"))
