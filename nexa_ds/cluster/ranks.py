"""Set up torch.distributed, and exchange small Python values between ranks."""

import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nexa_ds.cluster.devices import choose_device
from nexa_ds.cluster.launcher import Placement, export_rendezvous
from nexa_ds.cluster.precision import use_full_precision
from nexa_ds.cluster.rendezvous import bounded, meet
from nexa_ds.errors import InputError, NexaError, from_os_error

T = TypeVar("T")
ATTEMPT = "NEXA_ATTEMPT"
_NO_TIMEOUT = timedelta(days=7)  # preparing a corpus takes as long as it takes; the watchdog finds hangs


class Ranks:
    """A Gloo process group of all ranks, for everything but gradients. One thread may use it at a time."""

    def __init__(self, name: str) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.is_first = self.rank == 0
        self._group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT, group_desc=f"nexa-{name}")

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def exchange(self, numbers: Sequence[float]) -> list[list[float]]:
        """A faster `gather`, for a list of one length on every rank."""
        rows = torch.zeros(self.size, len(numbers), dtype=torch.float64)
        rows[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        return self.sum(rows).tolist()

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(values, group=self._group)
        return values

    def from_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0. Every rank gets its result, or raises its error."""
        outcome: Any = None
        if self.is_first:
            try:
                outcome = work()
            except NexaError as error:
                outcome = error
            except OSError as error:
                outcome = from_os_error(error)
        if self.size > 1:
            self.sum(torch.zeros(1))  # callers count on rank 0 waiting for the others too
            dist.broadcast_object_list(sent := [outcome], 0, self._group)
            outcome = sent[0]
        if isinstance(outcome, NexaError):
            raise outcome
        return outcome

    def time_out_after(self, seconds: float) -> None:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), self._group)

    def close(self) -> None:
        if self._group in dist.distributed_c10d._world.pg_map:  # the caller may have destroyed all groups
            dist.destroy_process_group(self._group)


@dataclass(frozen=True)
class World:
    """This rank's device, and where every rank runs."""

    team: Ranks
    device: torch.device
    hosts: list[str]  # by rank
    pids: list[int]

    @property
    def local_size(self) -> int:
        return self.hosts.count(self.hosts[self.team.rank])

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self.hosts[rank]}"


def join(place: Placement, timeout_seconds: float, may_exit: bool = True) -> World:
    """Choose this rank's device and form the process groups, or use the default group if there is one.

    Each stage may take `timeout_seconds`. With `may_exit`, a stage that cannot be interrupted ends the process.
    """
    export_rendezvous(place)
    device, store = _device_and_store(place, timeout_seconds, may_exit)
    on_gpu = device.type == "cuda"
    use_full_precision()
    if on_gpu:
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed takes it for the device
    os.environ["DS_ACCELERATOR"] = device.type
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "its default interface")
    with bounded(
        timeout_seconds,
        f"Rank {place.rank} on {socket.gethostname()} could not connect to the others, with Gloo on {interface}",
        "Name an interface that joins all nodes in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, and check the firewall.",
        may_exit,
    ):
        if not dist.is_initialized():
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=store,
                rank=place.rank,
                world_size=place.size,
                timeout=timedelta(seconds=timeout_seconds),
                device_id=device if on_gpu else None,
            )
        team = Ranks("control")
        team.gather(None)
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


def _device_and_store(place: Placement, timeout_seconds: float, may_exit: bool) -> tuple[torch.device, dist.Store]:
    if place.size == 1 or dist.is_initialized():
        return choose_device(place.local_rank), dist.HashStore()
    attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{os.environ.get(ATTEMPT)}"
    try:
        device = choose_device(place.local_rank)
    except NexaError as error:
        with contextlib.suppress(NexaError):  # the others must hear of it, but this rank's own cause comes first
            meet(place, error, timeout_seconds, attempt, may_exit)
        raise
    return device, meet(place, device.type, timeout_seconds, attempt, may_exit)
