"""Programs that `nexa doctor` runs on each node: one prints its facts, the other times an all-reduce."""

import json
import os
import sys
import time
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from nexa_ds.cluster.environment import place_compile_caches
from nexa_ds.errors import NexaError

PACKAGES = ("nexa_ds", "torch", "deepspeed", "transformers", "tokenizers")
_BYTES = 2**26


def facts(marker: str) -> dict[str, Any]:
    """Describe this node's software and devices. Seeing the file `marker` shows that the run directory is shared."""
    import torch

    from nexa_ds.cluster.devices import choose_device, unused_gpus_notice, usable_gpus

    try:  # before other imports, since torch warns only on the first CUDA query
        gpus, problem, notice = range(usable_gpus()), "", unused_gpus_notice()
        for index in gpus:
            choose_device(index)
    except NexaError as error:
        gpus, problem, notice = range(0), str(error), ""
    from nexa_ds.cluster.precision import has_fast_bf16
    from nexa_ds.model.attention import flash_attention_problem

    return {
        "versions": {name: _version(name) for name in PACKAGES},
        "gpus": [torch.cuda.get_device_name(index) for index in gpus],
        "gpu_problem": problem,
        "gpu_notice": notice,
        "has_driver": os.path.exists("/proc/driver/nvidia/version"),
        "cores": len(os.sched_getaffinity(0)),
        "bf16": has_fast_bf16(torch.device("cuda" if gpus else "cpu")),
        "flash_problem": flash_attention_problem(),
        "unlinked": [[a, b] for a in gpus for b in gpus if a < b and not torch.cuda.can_device_access_peer(a, b)],
        "sees_marker": os.path.exists(marker),
    }


def all_reduce_rate() -> float:
    """Measure the all-reduce bus bandwidth over the launched ranks, in bytes per second."""
    import torch
    import torch.distributed as dist

    from nexa_ds.cluster.launcher import Placement, placement
    from nexa_ds.cluster.ranks import join

    world = join(placement() or Placement(), timeout_seconds=60)
    values, seconds = torch.zeros(_BYTES // 4, device=world.device), []
    for _ in range(4):
        started = time.perf_counter()
        dist.all_reduce(values)
        float(values[0])
        seconds.append(time.perf_counter() - started)
    world.team.gather(None)
    return 2 * _BYTES * (1 - 1 / world.team.size) / min(seconds)


def _version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return "missing"


if __name__ == "__main__":
    place_compile_caches()
    print(json.dumps(facts(sys.argv[2]) if sys.argv[1] == "facts" else all_reduce_rate()), flush=True)
    os._exit(0)
