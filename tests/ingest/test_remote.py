"""The same files give the same corpus from a folder, over HTTP, from S3 and from the Hub."""

import gzip
import json
import os
import shutil
import sys

import boto3
import pyarrow
import pyarrow.parquet
import pytest
from helpers import distinct_records, manifest, nexa, write_jsonl
from moto.server import ThreadedMotoServer
from papers import LATEX, column, packed, pdf, write
from servers import Hub, Proxy, dropping_once, serving

from nexa_ds import Trainer, prepare
from nexa_ds.corpus.store import Corpus
from nexa_ds.errors import InputError, NexaError
from nexa_ds.ingest.readers import formats
from nexa_ds.ingest.remote import server as remote
from nexa_ds.ingest.report import read_inputs
from nexa_ds.privacy import without_credentials
from nexa_ds.run import pending
from nexa_ds.run.request import Request

SECRET = "c2lnbmF0dXJl"


def lines(count, seed):
    return "".join(json.dumps({"text": one["text"]}) + "\n" for one in distinct_records(["x"], count, seed))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "lab"
    files = {
        "notes/train.jsonl": lines(300, 0),
        "notes/test.jsonl": lines(5, 1),
        "packed/part 1 é.jsonl.gz": gzip.compress(lines(40, 2).encode()),
        "packed/more.zip": packed("zip", {"more.jsonl": lines(20, 3)}),
        "papers/heat.pdf": pdf(column(72, 700, ["Heat flows from the warmer body to the cooler one."] * 3)),
        "papers/light/main.tex": LATEX % ("", "Light bends. \\input{part}"),
        "papers/light/part.tex": "It slows in glass.",
        "README.md": "About the data.",
    }
    write(folder, files)
    (folder / "columns").mkdir()
    texts = [one["text"] for one in distinct_records(["x"], 60, 4)]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), folder / "columns/a.parquet", row_group_size=20)
    return folder


@pytest.fixture(autouse=True)
def _quick_and_local(monkeypatch):
    monkeypatch.setattr(remote, "_RETRY_SECONDS", (0,) * 4)
    monkeypatch.setattr(remote, "_LEAST_BLOCK", 2**12)
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def made(corpus, tmp_path):
    def prepared(*inputs, **options):
        out = tmp_path / f"corpus-{len(list(tmp_path.glob('corpus-*[0-9]')))}"
        return Corpus([prepare(inputs, out, tokenizer=corpus, workers=1, **options)])

    return prepared


@pytest.fixture
def s3(lab, monkeypatch):
    """The bucket `store`, with `lab`, behind a proxy."""
    import s3fs

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    target = "http://{}:{}".format(*moto.get_host_and_port())
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    client = boto3.client("s3", endpoint_url=target, region_name="us-east-1")
    client.create_bucket(Bucket="store", ACL="public-read")
    for path in filter(os.path.isfile, lab.rglob("*")):
        client.put_object(
            Bucket="store", Key=str(path.relative_to(lab.parent)), Body=path.read_bytes(), ACL="public-read"
        )
    with serving(lab, Proxy, target=target) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
    s3fs.S3FileSystem.clear_instance_cache()
    moto.stop()


@pytest.mark.parametrize("kind", [{}, {"ranges": False}, {"ranges": False, "states_size": False}], ids=str)
def test_a_folder_over_http_with_dropped_connections(kind, lab, made):
    with serving(lab.parent, on_body=dropping_once(), **kind) as web:
        corpus = made(f"{web.url}/lab")
    assert corpus.fingerprint == made(lab).fingerprint and len(web.on_body.dropped) > 3
    assert corpus.domains == ["columns", "notes", "packed", "papers"]
    report = {row["file"].removeprefix(f"{web.url}/lab/"): row["status"] for row in read_inputs(corpus.paths)}
    assert (report["README.md"], report["packed/more.zip/more.jsonl"]) == ("left out", "read")


@pytest.mark.parametrize("path", ["lab/notes/", "lab/notes/*.jsonl"])
def test_a_folder_with_a_query_is_refused_for_that(path, lab, made):
    with serving(lab.parent) as web, pytest.raises(InputError, match="cannot have a query") as refusal:
        made(f"{web.url}/{path}?sig={SECRET}")
    assert SECRET not in str(refusal.value)


def test_s3_with_dropped_connections_patterns_and_no_credentials(s3, lab, made, monkeypatch):
    s3.on_body = dropping_once()
    assert made("s3://store/lab/").fingerprint == made(lab).fingerprint and s3.on_body.dropped
    with pytest.raises(InputError, match="s3://store/lap: no such file"):
        made("s3://store/lap")
    sys.modules["s3fs"].S3FileSystem.clear_instance_cache()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert made("mine=s3://store/lab/p*/*.gz").fingerprint == made(f"mine={lab}/p*/*.gz").fingerprint


def test_a_pattern_over_http(lab, made):
    with serving(lab) as web:
        assert made(f"{web.url}/*/*.jsonl").fingerprint == made(f"{lab}/*/*.jsonl").fingerprint


def test_parquet_is_read_by_ranges_and_a_benchmark_in_it_is_left_out(lab, made, tmp_path, monkeypatch):
    folder = shutil.copytree(lab / "columns", tmp_path / "columns")
    quiz = [{"question": "Which gas is noble?", "choices": ["neon", "steam"], "answer": 0}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(quiz), folder / "quiz.parquet")
    monkeypatch.setattr(formats, "scratch_folder", lambda: pytest.fail("a copy was made"))
    with serving(tmp_path, on_body=dropping_once()) as web:
        assert made(f"{web.url}/columns/").fingerprint == made(lab / "columns").fingerprint


def test_a_data_set_on_the_hub(lab, corpus, made, tmp_path):
    with serving(lab, Hub) as hub:
        flags = ["--tokenizer", corpus, "--out", tmp_path / "hub"]
        nexa(
            "prepare",
            "hf://datasets/lab/set",
            *flags,
            env={"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"},
        )
    assert Corpus([tmp_path / "hub"]).fingerprint == made(lab).fingerprint


def test_a_cut_file_is_never_taken_as_whole_and_the_same_command_goes_on(lab, made):
    with serving(lab, on_body=lambda path: "drop") as web:
        with pytest.raises(NexaError, match="train.jsonl cannot be read") as raised:
            made(f"{web.url}/notes/train.jsonl", skip_broken=True)
        assert not isinstance(raised.value, InputError)
        web.on_body = lambda path: None
        assert made(f"{web.url}/notes/train.jsonl").fingerprint == made(lab / "notes/train.jsonl").fingerprint


@pytest.mark.parametrize("skip_broken", [False, True])
def test_a_file_that_changes_midway_is_refused_and_then_read_anew(skip_broken, made, tmp_path):
    (file := tmp_path / "notes.jsonl").write_text(lines(900, 0))
    with serving(tmp_path, on_body=lambda path: file.write_text(lines(1000, 1))) as web:
        with pytest.raises(NexaError, match=f"{web.url}/notes.jsonl changed while it was read"):
            made(f"{web.url}/notes.jsonl", skip_broken=skip_broken)
        assert made(f"{web.url}/notes.jsonl").fingerprint == made(file).fingerprint


def test_a_run_keeps_no_credential_and_resumes_without_reading_again(lab, config, tmp_path, capfd):
    run = tmp_path / "run"
    with serving(lab, secret=SECRET) as web:
        url = web.url.replace("//", f"//me:{SECRET}@") + f"/notes/train.jsonl?signature={SECRET}"
        with pytest.raises(InputError, match="refuses it"):
            Trainer(config, f"{web.url}/notes/train.jsonl?expired={SECRET[1:]}", run, 3)
        pending.record_early(Request(run, str(config), ("nexa.steps=3",), (url,)))
        with pytest.raises(InputError, match="Give the whole command again"):
            Trainer(out=run)
        stored = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
        Trainer(config, url, run, 3, stop_after=1).train()
        web.on_body = lambda path: "drop"
        Trainer(config, f"{url}&renewed=1", run, 3, stop_after=2).train()
    assert Trainer(out=run).train()["step"] == 3 and len(manifest(run)["corpus"]["paths"]) == 1
    stored += b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert b"train.jsonl" in stored and SECRET[1:].encode() not in stored + str(capfd.readouterr()).encode()


def test_a_run_refuses_remote_data_that_has_changed(config, tmp_path):
    file = write_jsonl(tmp_path / "notes.jsonl", distinct_records(["x"], 200, 0))
    with serving(tmp_path) as web:
        Trainer(config, f"{web.url}/notes.jsonl", tmp_path / "run", 2, stop_after=1).train()
        write_jsonl(file, distinct_records(["x"], 200, 1))
        with pytest.raises(InputError, match="another recipe"):
            Trainer(config, f"{web.url}/notes.jsonl", tmp_path / "run", 2)


@pytest.mark.parametrize(
    "url, shown",
    [
        ("a=https://me:p@ss@host:8/a@b.csv?X-Amz-Signature=1&b=2", "a=https://…@host:8/a@b.csv?…"),
        ("s3://ID:se/cret@store/part-?.jsonl", "s3://…@store/part-?.jsonl"),
        ("hf://datasets/lab/set@v2/*.parquet", "hf://datasets/lab/set@v2/*.parquet"),
    ],
)
def test_what_counts_as_a_credential(url, shown):
    assert without_credentials(url) == shown


def test_what_cannot_be_opened_has_a_remedy(made, monkeypatch):
    with pytest.raises(InputError, match="in the environment") as raised:
        made(f"s3://id:{SECRET}@store/a.jsonl")
    assert SECRET not in str(raised.value)
    with pytest.raises(InputError, match="htps.*Or use https://"):
        made("htps://127.0.0.1/a.jsonl")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(InputError, match=r'pip install "\.\[s3\]"'):
        made("s3://store/a.jsonl")
