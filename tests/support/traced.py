"""`nexa pretrain`, which writes each step's chunks to the file TRACE, and is killed after KILL_AFTER steps."""

import json
import os
import signal
import sys

from helpers import chunks_of

from nexa_ds import trainer
from nexa_ds.cli import main

state_after, steps = trainer._state_after, []


def traced(state, start, batch, *more):
    if os.environ["RANK"] == "0":
        with open(os.environ["TRACE"], "a") as file:
            print(json.dumps([batch.number, chunks_of(batch, start.corpus.domains)]), file=file)
    steps.append(batch.number)
    if len(steps) == int(os.environ.get("KILL_AFTER", 0)):
        os.kill(os.getpid(), signal.SIGKILL)
    return state_after(state, start, batch, *more)


trainer._state_after = traced
main(["pretrain", *sys.argv[1:]])
