"""`nexa pretrain` as a script, for `deepspeed`, `torchrun` and `srun`. It takes the same flags."""

import sys

from nexa_ds.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
