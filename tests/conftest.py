import os
import shutil
import sys
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import SMALL, layout, nexa, sample_records, write_jsonl
from hypothesis import settings
from open_models import open_model, untrained_export
from transformers import AutoModelForCausalLM

from nexa_ds.ingest.prepare import Options, prepare

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """The workers of one test run share it, so that each kernel is compiled once."""
    own = tmp_path_factory.getbasetemp()
    os.environ["NEXA_CACHE"] = str((own.parent if own.name.startswith("popen-gw") else own) / "cache")


@pytest.fixture(autouse=True)
def _cpu_unless_marked(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def corpus(home):
    source = write_jsonl(home / "sample.jsonl", sample_records())
    prepare([str(source)], home / "corpus", Options(vocab_size=400, validation_fraction=0.1))
    return home / "corpus"


@pytest.fixture(scope="session")
def config(home):
    (home / "small.yaml").write_text(SMALL)
    return home / "small.yaml"


@pytest.fixture(scope="session")
def job(config, corpus):
    """The flags of a small fp32 run with Azure Sky and domain routing, ending in --out."""
    return ["--config", config, "--data", corpus, "--out"]


@pytest.fixture(scope="session")
def reference(home, job):
    """An unbroken run on one rank."""
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        nexa("pretrain", *job, home / "reference")
    return home / "reference"


@pytest.fixture(scope="session")
def expert_parallel(home, job):
    """The same on two ranks, with ZeRO-2 and 2-way experts."""
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        nexa("pretrain", *job, home / "parallel", "--ranks", 2, *layout(2, 2))
    return home / "parallel"


@pytest.fixture(scope="session")
def exported(home, expert_parallel):
    nexa("export", expert_parallel, "--out", home / "model")
    return home / "model"


@pytest.fixture(scope="session")
def lively(exported, home):
    """Large random weights, so that every token depends on all of the context, and some completions end."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(exported)
    for param in model.parameters():
        param.data.normal_(0, 0.5 if param.ndim > 1 else 1)
    model.model.embed_tokens.weight.data[0] *= 2
    model.save_pretrained(home / "lively")
    for file in exported.glob("tokenizer*"):
        shutil.copy(file, home / "lively")
    return home / "lively"


@pytest.fixture(scope="session")
def raw(home, corpus):
    return home / "sample.jsonl"


@pytest.fixture(scope="session")
def upcycled(home, raw):
    """Returns the folder with a family's small open model as `source`, and its untrained `run` and `export`."""

    @cache
    def folder_of(family, scaled=False, tied=False):
        folder = home / f"{family}-{scaled}-{tied}"
        untrained_export(open_model(folder / "source", family, scaled, tied), raw, folder)
        return folder

    return lambda family, scaled=False, tied=False: folder_of(family, scaled, tied)
