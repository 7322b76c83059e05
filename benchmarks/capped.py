"""`capped.py BYTES FLAGS` is `nexa pretrain FLAGS` with that much memory to train in, on a GPU or the host."""

import resource
import sys

import psutil
import torch

from nexa_ds.cli import main

if __name__ == "__main__":
    room = int(sys.argv[1])
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    elif resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:  # a restart inherits the limit
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, resource.RLIM_INFINITY))
    main(["pretrain", *sys.argv[2:]])
