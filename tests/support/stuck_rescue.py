"""inject.py, where rank 0's copy of its state blocks until the first restart, as behind a stuck NCCL collective."""

import os
import runpy
import threading
from pathlib import Path

from nexa_ds.checkpoint.saver import Saver
from nexa_ds.cluster import ranks

save = Saver.save


def stuck(self, manifest, *arguments):
    if manifest.step == 6 and os.environ["RANK"] == "0" and ranks.ATTEMPT not in os.environ:
        threading.Event().wait()
    save(self, manifest, *arguments)


Saver.save = stuck
runpy.run_path(str(Path(__file__).with_name("inject.py")), run_name="__main__")
