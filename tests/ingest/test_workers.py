"""The pools of forked processes."""

import gc
import os

from nexa_ds.ingest.workers import in_order


def test_a_worker_leaves_its_parents_garbage_alone(tmp_path):
    class Cycle:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    gc.disable()
    try:
        garbage = Cycle()
        garbage.itself = garbage
        del garbage
        assert len(list(in_order([(2, None)], gc.collect, 1))) == 1
    finally:
        gc.enable()
    gc.collect()
    assert [file.name for file in tmp_path.iterdir()] == [str(os.getpid())]
