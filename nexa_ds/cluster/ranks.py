"""Join the other ranks, and talk to them about everything but gradients."""

import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nexa_ds.cluster.launcher import Placement, export_rendezvous
from nexa_ds.errors import InputError, NexaError, from_os_error

T = TypeVar("T")
ATTEMPT = "NEXA_ATTEMPT"
_NO_TIMEOUT = timedelta(days=7)  # preparing a corpus takes as long as it takes; the watchdog finds hangs


class Team:
    """All ranks, over a CPU group of their own. One thread may use it at a time."""

    def __init__(self, name: str) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.is_first = self.rank == 0
        self._group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT, group_desc=f"nexa-{name}")

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def exchange(self, numbers: Sequence[float]) -> list[list[float]]:
        """A faster `gather`, for a list of one length on every rank."""
        rows = torch.zeros(self.size, len(numbers), dtype=torch.float64)
        rows[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(rows, group=self._group)
        return rows.tolist()

    def from_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. All get its result, or all raise its error."""
        outcome: Any = None
        if self.is_first:
            try:
                outcome = work()
            except NexaError as error:
                outcome = error
            except OSError as error:
                outcome = from_os_error(error)
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, NexaError):
            raise outcome
        return outcome


@dataclass(frozen=True)
class World:
    team: Team
    device: torch.device
    hosts: list[str]  # by rank
    pids: list[int]

    @property
    def local_size(self) -> int:
        return self.hosts.count(self.hosts[self.team.rank])

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self.hosts[rank]}"


def join(place: Placement, timeout_seconds: float) -> World:
    export_rendezvous(place)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", place.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed takes it for the device
    os.environ["DS_ACCELERATOR"] = device.type
    timeout = timedelta(seconds=timeout_seconds)
    store: dist.Store = dist.HashStore()
    if place.size > 1:
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        # An agent's store outlives a restart, and still holds the dead ranks' addresses.
        store = dist.PrefixStore(f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{os.environ.get(ATTEMPT)}", store)
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=place.rank,
        world_size=place.size,
        timeout=timeout,
        device_id=device if on_gpu else None,
    )
    team = Team("control")
    gpu = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else None
    hosts, pids, gpus = map(list, zip(*team.gather((socket.gethostname(), os.getpid(), gpu)), strict=True))
    if on_gpu and len(set(gpus)) < place.size and "MIG" not in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
        raise InputError(f"{place.size} ranks share {len(set(gpus))} GPUs. Start one rank a GPU.")
    own = os.sched_getaffinity(0)
    sharing = sum(
        host == hosts[place.rank] and bool(cores & own) for host, cores in zip(hosts, team.gather(own), strict=True)
    )
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), len(own) // sharing)))
    return World(team, device, hosts, pids)
