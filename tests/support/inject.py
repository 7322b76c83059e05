"""Put a fault into training, and as a script run `nexa pretrain`. FAULT is its name and numbers, as "nan 7 8"."""

import errno
import os
import resource
import sys
import time

import psutil
import torch

from nexa_ds.checkpoint import saver
from nexa_ds.cli import main
from nexa_ds.cluster.ranks import ATTEMPT
from nexa_ds.engine.engine import Engine
from nexa_ds.run.out_of_memory import OutOfMemory

fault, *words = os.environ["FAULT"].split()
numbers, is_last = list(map(int, words)), int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
accumulate, handled, kept, steps = Engine.accumulate, OutOfMemory.handled, [], []


def limit_memory(room_bytes):
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        limit = psutil.Process().memory_info().data + room_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


def leave_a_gap(module, inputs, out):
    """One block at a time. The first leaves a gap, behind a tensor that stays, which is too small for the others."""
    block = torch.empty(2**28 + 2**24 * len(kept))
    kept[:] = kept or [block.new_empty(2**25)]


def use_the_last_page(module, inputs, out):
    """Leaves no room for a new thread's stack, as a kept heap does once it has grown to the limit."""
    limit_memory(0)
    torch.empty(2**30)


def note_step(self, step):
    steps.append(step)
    return handled(self, step)


def faulty(self, *arguments):
    hooks, layer, step = [], self.objective.model.layers[1], steps[-1]
    if fault == "slow":
        time.sleep(numbers[0] / 1000)
    if fault == "straggler" and is_last:
        hooks.append(layer.register_forward_hook(lambda module, inputs, out: time.sleep(out.shape[1] * 5e-4)))
    if fault == "hang" and is_last and step in numbers:
        time.sleep(600)
    if fault in ("nan", "spike") and is_last and step in numbers:
        factor = torch.nan if fault == "nan" else 1e4

        def corrupt(module, inputs, out):
            out.register_hook(lambda grad: grad * factor)

        hooks.append(layer.register_forward_hook(corrupt))
    if fault == "memory" and is_last and step >= numbers[0]:
        # A real failed allocation: under a real limit, a micro-batch asks for 8 MB a token.
        limit_memory(numbers[1] * 2**23)

        def allocate(module, inputs, out):
            torch.empty(out.shape[1] * 2**21)

        hooks.append(layer.register_forward_hook(allocate))
    if fault == "gap" and is_last and step >= numbers[0]:
        limit_memory(7 * 2**28)
        hooks.append(layer.register_forward_hook(leave_a_gap))
    if fault == "brim" and is_last and step in numbers and ATTEMPT not in os.environ:
        hooks.append(layer.register_forward_hook(use_the_last_page))
    try:
        return accumulate(self, *arguments)
    finally:
        for hook in hooks:
            hook.remove()


def write_until_full(path, *arguments, write=saver.write_tensors):
    if fault == "full" and is_last and f"{numbers[0]:08d}" in str(path):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return write(path, *arguments)


if fault == "brim":  # a restart inherits the limit
    resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
if fault == "fp16":  # stands in for hardware that has it
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True
Engine.accumulate, OutOfMemory.handled, saver.write_tensors = faulty, note_step, write_until_full
if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
