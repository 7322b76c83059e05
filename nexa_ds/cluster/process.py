"""The process that a rank runs in: the command's own, which Nexa may end or restart, or a caller's."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NoReturn

import torch
import torch.distributed as dist

from nexa_ds.cluster.devices import unused_gpus_notice
from nexa_ds.cluster.environment import (
    keep_freed_pages,
    library_call,
    release_freed_pages,
    return_freed_pages,
    set_library_defaults,
)
from nexa_ds.cluster.launcher import Placement, placement, restore_granted_devices
from nexa_ds.cluster.out_of_memory import RETURN_FREED_PAGES, is_out_of_memory
from nexa_ds.cluster.precision import full_precision
from nexa_ds.cluster.ranks import World, join
from nexa_ds.cluster.stopping import StopRequest
from nexa_ds.config import RunConfig
from nexa_ds.errors import NexaError
from nexa_ds.terminal import say

_MIN_RENDEZVOUS_SECONDS = 120


@dataclass(frozen=True)
class Process:
    """How a Trainer treats its process. `fail` ends the process from any thread, and is None in a caller's."""

    stop: StopRequest
    fail: Callable[[NexaError], NoReturn] | None

    @classmethod
    def of_caller(cls) -> "Process":
        return cls(StopRequest(take_signals=False), None)

    @property
    def is_ours(self) -> bool:
        return self.fail is not None

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Wrap each call from Python. Signal handlers, environment and logging are as before once it returns."""
        if self.is_ours:
            yield
            return
        with library_call(remember=True), self.stop.listening(), torch_defaults():
            try:
                yield
            except (RuntimeError, MemoryError) as error:
                if cause := known_cause(error):
                    raise NexaError(f"Training stopped: {cause} The checkpoints are intact.") from error
                raise

    def join(self, config: RunConfig, resources: ExitStack) -> World:
        """Choose a device and join the launcher's other ranks. In a caller's process `resources` undoes what it can."""
        set_library_defaults()
        restore_granted_devices()  # before any library starts CUDA, which reads the variable once
        place = current_placement()
        config.check_ranks(place.size)
        if not self.is_ours:
            resources.callback(_free_memory)
            resources.callback(torch.set_num_threads, torch.get_num_threads())
        world = join(place, max(_MIN_RENDEZVOUS_SECONDS, config.nexa.guard.hang_seconds), self.is_ours)
        if place.rank == 0 and (notice := unused_gpus_notice()):
            say(f"nexa: {notice}")
        if not self.is_ours:
            resources.callback(world.team.close)
            if place.size == 1 and world.device.type == "cuda" and torch.cuda.device_count() > 1:
                say("nexa: A Trainer uses one GPU. To use them all, start the script with torchrun or deepspeed.")
        return world

    def keep_freed_pages(self, device: torch.device, resources: ExitStack) -> bool:
        """On a CPU, make malloc keep freed memory until `resources` closes. Returns whether it does."""
        if device.type != "cpu" or RETURN_FREED_PAGES in os.environ:
            return False
        keep_freed_pages()
        resources.callback(return_freed_pages)
        return True


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Suspend what changes results: a caller's `no_grad`, `inference_mode`, autocast, TF32, dtype and device."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(full_precision())
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


def known_cause(error: BaseException) -> str:
    """Put a library's error into a sentence, if it is one that a healthy job can meet. Otherwise return ""."""
    if is_out_of_memory(error):
        return (
            "out of memory outside a micro-batch, so smaller ones would not help. `nexa plan` finds a layout that fits."
        )
    if any(text in str(error) for text in ("Connection closed", "Connection reset", "Broken pipe", "Timed out wait")):
        return "lost contact with another rank."
    return ""


def _free_memory() -> None:
    gc.collect()
    release_freed_pages()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def current_placement() -> Placement:
    """This process's place among the ranks, by the caller's process group or the launcher's variables."""
    place = placement() or Placement()
    return Placement(dist.get_rank(), dist.get_world_size(), place.local_rank) if dist.is_initialized() else place
