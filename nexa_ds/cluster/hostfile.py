"""Strict parsing of DeepSpeed's hostfile, since its launcher silently ignores several mistakes."""

import codecs
import re
from pathlib import Path

from nexa_ds.errors import InputError

_MAX_BYTES = 2**20


def read_hostfile(path: Path) -> dict[str, int]:
    """Return the number of slots (GPUs) of each host."""
    if not path.is_file():
        raise InputError(f"{path} does not exist, so `deepspeed` would run on this machine alone. Check the path.")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over the limit of {_MAX_BYTES:,} bytes for a hostfile. Check the path.")
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(
            f"{path} starts with a byte-order mark, which becomes part of a host's name. Save it as plain ASCII."
        )
    hosts: dict[str, int] = {}
    for number, line in enumerate(content.decode(errors="replace").splitlines(), 1):
        if line.strip() and not line.strip().startswith("#"):
            match = re.fullmatch(r"\s*(\w[\w.@:-]*)\s+slots=([1-9][0-9]{0,5})\s*(#.*)?", line)
            if not match:
                raise InputError(f"{path}:{number}: {line.strip()!r:.100} is not a host. Write `NAME slots=GPUS`.")
            if match[1] in hosts:
                raise InputError(f"{path}:{number}: {match[1]} is listed twice. Remove one line.")
            hosts[match[1]] = int(match[2])
    if not hosts:
        raise InputError(f"{path} lists no host. Add a line such as `localhost slots=1`.")
    return hosts
