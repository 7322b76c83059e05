import json
import shlex

import pytest
from helpers import nexa, sets

from nexa_ds.config import load_config
from nexa_ds.planning.layout import Cluster, assess, recommend


@pytest.mark.parametrize("name", ["mini", "cot", "ultramax"])
@pytest.mark.parametrize("gpus", [1, 3, 16, 512])
def test_recommended_flags_are_valid_fit_and_stay_within_a_node(name, gpus):
    cluster = Cluster(gpus, 24 * 2**30, ranks_per_node=4)
    config = load_config(name, shlex.split(recommend(load_config(name), cluster).flags)[1::2])
    config.check_ranks(gpus)
    assert assess(config, cluster).fits and config.expert_parallel.autoep_size <= 4


def test_the_command():
    command = ["plan", "--config", "ultramax", "--gpus", 16]
    assert "Estimates" in nexa(*command, "--gpu-memory", 80).stdout
    assert not json.loads(nexa(*command, "--gpu-memory", 2, "--json").stdout)["fits"]


def test_pretrain_warns_when_a_run_cannot_fit(job, tmp_path):
    flags = sets(
        nexa__compile=False,
        nexa__batch__tokens=10**9,
        nexa__batch__micro_tokens=10**9,
        nexa__batch__tokens_warmup="{start: 64, steps: 1000000000}",
    )
    assert "is estimated to need" in nexa("pretrain", *job, tmp_path, "--steps", 1, *flags).stdout
