"""Let the ranks find each other before any process group exists, and in bounded time.

They meet at a key-value store on rank 0's node. There each says whether it can train, and how it reached that node.
Gloo is then pointed at the network that has just been seen to work: left alone, it listens wherever the host's name
resolves to, which may be loopback or a network that the other nodes cannot reach.
"""

import contextlib
import ipaddress
import json
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

import psutil
import torch.distributed as dist

from nexa_ds.cluster.launcher import LOOPBACK, Placement, is_on_one_machine, launcher_hosts_store
from nexa_ds.cluster.threads import deadline
from nexa_ds.errors import InputError, NexaError

_GRACE_SECONDS = 5.0  # for torch's own time-out, whose error says more, to come first
_STORE_REMEDY = "Set MASTER_ADDR to an address of rank 0's node that every node reaches, and check the firewall."


class _Arrival(NamedTuple):
    host: str
    device_type: str
    problem: str  # why this rank cannot train
    exit_status: int
    master_address: str  # what MASTER_ADDR resolves to there


def meet(place: Placement, device: str | NexaError, seconds: float, attempt: str, may_exit: bool = True) -> dist.Store:
    """Wait for all ranks at the store. `device` is this rank's device type, or an error that every rank then raises."""
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise InputError(f"WORLD_SIZE is {place.size}, but {missing[0]} is not set. Set it alike for every rank.")
    master, port, host = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), socket.gethostname()
    failure = f"Rank {place.rank} on {host} could not meet the others at {master}:{port}"
    with bounded(seconds, failure, _STORE_REMEDY, may_exit):
        # An agent's store outlives a restart, and still holds the dead ranks' addresses.
        store = dist.PrefixStore(attempt, _open_store(place, master, port, seconds))
        own_address, master_address = _route(master, port)
    if isinstance(device, NexaError):
        own = _Arrival(host, "", str(device), device.exit_status, master_address)
    else:
        own = _Arrival(host, device, "", 0, master_address)
    with bounded(seconds, failure, _STORE_REMEDY, may_exit):
        arrivals = _exchange(store, place, own)
    _check_devices(arrivals)
    if interface := _interface(own_address, [arrival.master_address for arrival in arrivals]):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return store


@contextlib.contextmanager
def bounded(seconds: float, failure: str, remedy: str, may_exit: bool = True) -> Iterator[None]:
    """Add the remedy to a network error at start-up. If `may_exit`, also end a rank that ignores its time-out."""

    def give_up() -> None:
        with contextlib.suppress(OSError):
            print(f"nexa: {failure} (no answer in {seconds:g} s). {remedy}", file=sys.stderr, flush=True)
        os._exit(1)

    try:
        with deadline(seconds + _GRACE_SECONDS, give_up) if may_exit else contextlib.nullcontext():
            yield
    except (RuntimeError, OSError) as error:
        cause = " ".join(str(error).partition("Exception raised from")[0].split())
        raise NexaError(f"{failure} ({cause}). {remedy}") from error


def _open_store(place: Placement, master: str, port: int, seconds: float) -> dist.Store:
    hosts_it, listener = place.rank == 0 and not launcher_hosts_store(), None
    if hosts_it and is_on_one_machine(place):  # torch's own socket would listen on every interface
        listener = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN).detach()
    timeout = timedelta(seconds=seconds)
    return dist.TCPStore(master, port, place.size, hosts_it, timeout, wait_for_workers=False, master_listen_fd=listener)


def _exchange(store: dist.Store, place: Placement, own: _Arrival) -> list[_Arrival]:
    keys = [f"arrived/{rank}" for rank in range(place.size)]
    store.set(keys[place.rank], json.dumps(own))
    try:
        store.wait(keys)
    except dist.DistStoreError:
        absent = ", ".join(str(rank) for rank, key in enumerate(keys) if not store.check([key]))
        raise TimeoutError(f"no word from rank {absent}") from None
    arrivals = [_Arrival(*json.loads(value)) for value in store.multi_get(keys)]
    store.set(f"read/{place.rank}", "")
    if place.rank == 0:  # the store may end with this rank
        store.wait([f"read/{rank}" for rank in range(place.size)])
    return arrivals


def _check_devices(arrivals: Sequence[_Arrival]) -> None:
    worst = max(arrivals, key=lambda arrival: arrival.exit_status)
    if worst.problem:
        raise (InputError if worst.exit_status == InputError.exit_status else NexaError)(worst.problem)
    hosts = {arrival.device_type: arrival.host for arrival in arrivals}
    if len(hosts) > 1:
        raise InputError(
            f"A rank on {hosts['cuda']} has a GPU, but one on {hosts['cpu']} has none. "
            "Give every rank a GPU, and check CUDA_VISIBLE_DEVICES there."
        )


def _route(master: str, port: int) -> tuple[str, str]:
    """This node's address on the way to the store, and the store's. A name may have addresses that lead nowhere."""
    with socket.create_connection((master, port), timeout=_GRACE_SECONDS) as connection:
        return connection.getsockname()[0], connection.getpeername()[0]


def _interface(own_address: str, master_addresses: Sequence[str]) -> str | None:
    """The interface that leads to rank 0's node; or on that node, the one at which the other nodes arrived."""
    interfaces = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
    outward = [address for address in master_addresses if not ipaddress.ip_address(address).is_loopback]
    # Rank 0's own view of its name comes first in the list, and is the one to distrust.
    views = [address for address in outward if address != master_addresses[0]] or outward
    if not views:
        return "lo"
    return next((interfaces[address] for address in (*views, own_address) if address in interfaces), None)
