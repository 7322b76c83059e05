"""The time and peak memory of `nexa prepare` from S3, over those from a folder. S3 is moto's server, on loopback."""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import boto3
from moto.server import ThreadedMotoServer

from nexa_ds.corpus.store import Corpus

_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "x", "AWS_SECRET_ACCESS_KEY": "x", "AWS_EC2_METADATA_DISABLED": "true"}
# A small process starts the command, which would otherwise inherit the peak of this one.
_STARTER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


def _measured(given: str, out: Path, tokenizer: str) -> dict[str, float]:
    """The time of `nexa prepare`, its processes' CPU time, and the peak memory of the largest of them."""
    command = [sys.executable, "-m", "nexa_ds", "prepare", given, "--out", str(out), "--tokenizer", tokenizer]
    started = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", _STARTER, *command], text=True)
    cpu_seconds, peak_kib = map(float, printed.split()[-2:])
    return {"seconds": time.perf_counter() - started, "cpu_seconds": cpu_seconds, "peak_mib": peak_kib / 1024}


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("file", type=Path, help="JSON Lines")
    flags.add_argument("--tokenizer", required=True)
    arguments = flags.parse_args()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # or the server logs every request
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ.update(_CREDENTIALS, AWS_ENDPOINT_URL="http://{}:{}".format(*server.get_host_and_port()))
    client = boto3.client("s3", region_name="us-east-1")
    client.create_bucket(Bucket="lab")
    client.upload_file(str(arguments.file), "lab", arguments.file.name)
    with tempfile.TemporaryDirectory() as folder:
        local = _measured(str(arguments.file), Path(folder, "local"), arguments.tokenizer)
        remote = _measured(f"s3://lab/{arguments.file.name}", Path(folder, "remote"), arguments.tokenizer)
        is_same = len({Corpus([Path(folder, name)]).fingerprint for name in ("local", "remote")}) == 1
    for name in local:
        print(f"{name}: {local[name]:.0f} local, {remote[name]:.0f} from S3, ratio {remote[name] / local[name]:.2f}")
    print(f"same fingerprint: {is_same}")
