"""Temporary copies of the user's text outlive no job for longer than until the next one."""

import gzip
import os
import signal
import subprocess
import sys
import tempfile

import pytest
from papers import packed, write

from nexa_ds.ingest.documents import Reading
from nexa_ds.ingest.entries import EntryReader
from nexa_ds.ingest.inputs.listing import find_sources
from nexa_ds.storage.scratch import scratch_folder

KILLED_WHILE_READING = """
import os, signal, sys
from nexa_ds.ingest.documents import Reading
from nexa_ds.ingest.entries import EntryReader
from nexa_ds.ingest.inputs.listing import find_sources

readers = {".own": lambda path: os.kill(os.getpid(), signal.SIGKILL)}
for entries in EntryReader(Reading(), readers).each(find_sources(sys.argv[1:], print, readers), 1):
    list(entries)
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize("name", ["a.zip", "a.own.gz"])
def test_the_next_run_removes_what_a_killed_one_unpacked(tmp_path, temporary, name):
    write(tmp_path, {"a.zip": packed("zip", {"a.own": "Private."}), "a.own.gz": gzip.compress(b"Private.")})
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_READING, tmp_path / name]).returncode == -signal.SIGKILL
    assert [path.read_text() for path in temporary.rglob("a.own")] == ["Private."]
    sources = find_sources([str(write(tmp_path / "next", {"b.txt": "B"}))], print)
    assert sum(len(list(entries)) for entries in EntryReader(Reading(), {}).each(sources, 1)) == 1
    assert not list(temporary.iterdir())


def test_live_jobs_and_other_files_are_left_alone(tmp_path, temporary, monkeypatch):
    kept = {"tmp/nexa-scratch-mine/a.txt": "A", "elsewhere/nexa-temporary-files/b.txt": "B"}
    write(tmp_path, kept)
    (temporary / "nexa-scratch-link").symlink_to(tmp_path / "elsewhere")
    with scratch_folder() as live:
        assert not list(live.iterdir()) and live.parent.stat().st_mode & 0o077 == 0
        write(live, {"c.txt": "C"})
        with scratch_folder() as second:
            assert second != live and (live / "c.txt").exists()
    assert not live.parent.exists() and all((tmp_path / name).exists() for name in kept)
    anothers = write(temporary / "nexa-scratch-abcd1234", {"nexa-temporary-files/d.txt": "D"})
    monkeypatch.setattr(os, "getuid", lambda: anothers.stat().st_uid + 1)
    with scratch_folder():
        assert anothers.exists()
