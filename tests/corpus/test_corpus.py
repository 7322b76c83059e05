import json
import signal
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import NEXA, finish, nexa, sample_records, start, wait_until, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.order import Shuffled
from nexa_ds.errors import InputError
from nexa_ds.ingest import batches
from nexa_ds.ingest import prepare as preparing
from nexa_ds.ingest.builtin import SUBJECTS, builtin_file
from nexa_ds.ingest.prepare import Options, prepare

SPLITS = ("train", "validation")
PIECES = st.sampled_from(
    ["The cell", " moves", ". ", "\n", "\n\n", "# Head", "<|endoftext|>", "é∑😀", "\r\n", " " * 7]
) | st.text(max_size=5)


def make(folder, records, **options):
    prepare([str(write_jsonl(folder / "a.jsonl", records))], folder / "corpus", Options(**options), workers=1)
    return Corpus([folder / "corpus"])


def chunks_in_order(corpus, name, seq_len):
    split = corpus.split(name, seq_len)
    return [
        chunk
        for domain, slots in enumerate(split.slots)
        for slot in range(slots)
        for chunk in split.read_slot(domain, slot)
    ]


def texts_of(corpus, name):
    return [corpus.tokenizer.decode(tokens) for _, tokens in corpus.documents(name)]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@given(st.lists(st.lists(PIECES, max_size=80).map("".join), min_size=1, max_size=8), st.integers(2, 70))
def test_chunks_decode_to_every_kept_document_and_an_epoch_visits_each_once(corpus, texts, seq_len):
    texts.append("never empty")
    with tempfile.TemporaryDirectory() as folder:
        made = make(
            Path(folder), [{"text": text, "domain": "ab"[len(text) % 2]} for text in texts], tokenizer=str(corpus)
        )
        chunks = [chunk for name in SPLITS for chunk in chunks_in_order(made, name, seq_len)]
        assert all(
            0 < len(chunk.tokens) <= seq_len and made.tokenizer.end_id not in chunk.tokens[:-1] for chunk in chunks
        )
        tokens, labels = (np.concatenate([getattr(chunk, name) for chunk in chunks]) for name in ("tokens", "labels"))
        ends = tokens == made.tokenizer.end_id
        assert (labels == np.where(ends, -100, np.roll(tokens, -1))).all()
        decoded = [made.tokenizer.decode(document) for document in np.split(tokens, np.flatnonzero(ends)[:-1] + 1)]
        assert sorted(decoded) == sorted({text for text in texts if text.strip()})
        split = made.split("train", seq_len)
        for epoch in (0, 1):
            read = [
                Shuffled(split, 1)(domain, epoch * slots + nth)
                for domain, slots in enumerate(split.slots)
                for nth in range(slots)
            ]
            assert Counter(chunk.tokens.tobytes() for slot in read for chunk in slot) == Counter(
                chunk.tokens.tobytes() for chunk in chunks_in_order(made, "train", seq_len)
            )


@pytest.mark.parametrize("heading", ["## Next", "\\section{Next}"])
def test_cuts_prefer_sections_then_paragraphs_then_sentences(tmp_path, corpus, heading):
    sentence = "The cell divides the gene."
    paragraph = " ".join([sentence] * 3) + "\n\n"
    made = make(tmp_path, [{"text": paragraph * 3 + f"{heading}\n\n" + paragraph * 3}], tokenizer=str(corpus))
    size = len(made.tokenizer.encode(paragraph))

    def first_chunk(seq_len):
        return made.tokenizer.decode(chunks_in_order(made, "train", seq_len)[0].tokens)

    assert first_chunk(5 * size) == paragraph * 3
    assert first_chunk(3 * size - 2) == paragraph * 2
    assert first_chunk(size - 4) == f"{sentence} {sentence}"


def test_the_command_counts_drops_and_keeps_splits_apart(tmp_path):
    records = sample_records(3)
    source = write_jsonl(tmp_path / "a.jsonl", [*records, records[0], {"text": " ", "domain": "physics"}, {"text": 1}])
    command = ["prepare", source, "--out", tmp_path / "corpus", "--vocab-size", 300]
    assert "a.jsonl:12" in nexa(*command, status=2).stderr and not (tmp_path / "corpus").exists()
    total = next(
        line for line in nexa(*command, "--skip-broken").stdout.splitlines() if line.startswith("total")
    ).split()
    assert (total[1], total[3:]) == ("9", ["3", "1", "1", "1"])
    corpus, manifest = Corpus([tmp_path / "corpus"]), json.loads((tmp_path / "corpus/manifest.json").read_text())
    assert not set(texts_of(corpus, "train")) & set(texts_of(corpus, "validation"))
    assert manifest["tokens"] == sum(len(tokens) for name in SPLITS for _, tokens in corpus.documents(name))
    assert "--overwrite" in nexa(*command, status=2).stderr
    nexa(*command, "--overwrite", status=2)  # a failed replacement spares the old corpus
    assert Corpus([tmp_path / "corpus"]).fingerprint == corpus.fingerprint
    assert "not a corpus" in nexa("prepare", source, "--out", tmp_path, "--overwrite", status=2).stderr


def test_any_workers_and_any_interruption_give_the_same_bytes(tmp_path, monkeypatch):
    inputs = [str(write_jsonl(tmp_path / f"{seed}.jsonl", sample_records(seed=seed % 2))) for seed in range(3)]
    options, notices = Options(vocab_size=400), []
    prepare(inputs, tmp_path / "one", options, workers=1)
    monkeypatch.setattr(batches, "_BATCH_CHARS", 3000)
    monkeypatch.setattr(preparing, "_COMMIT_SECONDS", 0.001)

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(inputs, tmp_path / "three", options, workers=3, progress=interrupt)
    with pytest.raises(InputError, match="half written"):
        Corpus([tmp_path / "three"])
    prepare(inputs, tmp_path / "three", options, workers=2, notify=notices.append)
    assert "Resuming" in notices[0] and files(tmp_path / "one") == files(tmp_path / "three")


@pytest.mark.slow
def test_a_killed_job_resumes(tmp_path, corpus):
    command = ["prepare", write_jsonl(tmp_path / "a.jsonl", sample_records(20_000)), "--tokenizer", corpus, "--out"]
    process = start(*NEXA, *command, tmp_path / "killed", "--workers", 1)
    wait_until(lambda: sum(path.stat().st_size for path in tmp_path.glob("killed.partial/*.marks")) > 3_000_000)
    process.send_signal(signal.SIGKILL)
    assert finish([process])[0] == [-9]
    nexa(*command, tmp_path / "killed")
    nexa(*command, tmp_path / "whole")
    assert files(tmp_path / "killed") == files(tmp_path / "whole")


@pytest.mark.parametrize("file_count", [1, 3])
def test_parts_are_disjoint_and_must_all_be_there(tmp_path, file_count):
    records = [sample_records(10, seed) for seed in range(file_count)]
    inputs = [str(write_jsonl(tmp_path / f"{index}.jsonl", own)) for index, own in enumerate(records)]
    prepare(inputs, tmp_path / "corpus/part-00000", Options(vocab_size=400, part=0, parts=2))
    with pytest.raises(InputError, match=r"\[1\] are missing"):
        Corpus([tmp_path / "corpus"])
    prepare(inputs, tmp_path / "corpus/part-00001", Options(vocab_size=400, part=1, parts=2))
    corpus = Corpus([tmp_path / "corpus"])
    assert sorted(texts_of(corpus, "train") + texts_of(corpus, "validation")) == sorted(
        one["text"] for own in records for one in own
    )
    assert sum(len(chunk.tokens) for name in SPLITS for chunk in chunks_in_order(corpus, name, 33)) == corpus.tokens


def test_one_end_token_and_ids_beyond_16_bits(tmp_path):
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(65_529)} | {"</s>": 65_529}, "w0"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.WhitespaceSplit(), decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 65_529)])
    backend.add_tokens([f"added{index}" for index in range(10)])
    backend.enable_truncation(2)
    backend.save(str(tmp_path / "given.json"))
    corpus = make(tmp_path, [{"text": "w7 added9 </s> w8"}], tokenizer=str(tmp_path / "given.json"))
    assert [tokens.tolist() for _, tokens in corpus.documents("train")] == [[7, 65_539, 8, 65_529]]
    assert AutoTokenizer.from_pretrained(tmp_path / "corpus").eos_token_id == 65_529


def test_residues_are_one_token_each_for_stock_transformers_too(tmp_path):
    (tmp_path / "p.fasta").write_text(">a\nMKVDNADNA\n")
    prepare(
        [str(tmp_path / "p.fasta"), str(write_jsonl(tmp_path / "t.jsonl", [{"text": "DNA DNA"}]))], tmp_path / "corpus"
    )
    tokens = dict(Corpus([tmp_path / "corpus"]).documents("train"))["p"]
    assert (
        len(tokens) == 10
        and AutoTokenizer.from_pretrained(tmp_path / "corpus")("MKVDNADNA").input_ids == tokens[:-1].tolist()
    )


def test_only_responses_are_trained_on_and_the_template_agrees(tmp_path, corpus):
    turns = [
        ("system", "Be brief."),
        ("user", "The cell?"),
        ("assistant", "It divides."),
        ("user", "Why?"),
        ("assistant", "Energy."),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    messages[-1]["reasoning"] = "It grows."
    made = make(tmp_path, [{"messages": messages}], tokenizer=str(corpus))
    (chunk,) = chunks_in_order(made, "train", 512)
    assert Shuffled(made.split("train", 512), 0).locate(0, 0, 1).predicted.tolist() == [(chunk.labels >= 0).sum()]
    assert made.tokenizer.decode(chunk.labels[chunk.labels >= 0]) == "It divides.<think>\nIt grows.\n</think>\nEnergy."
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "corpus").apply_chat_template(messages)["input_ids"]
        == chunk.tokens.tolist()
    )


def test_a_cut_shard_is_refused(tmp_path, corpus):
    make(tmp_path, sample_records(2), tokenizer=str(corpus))
    (tmp_path / "corpus/0000-train.tokens").write_bytes(b"")
    with pytest.raises(InputError, match="wrong size"):
        Corpus([tmp_path / "corpus"])


def test_the_built_in_corpus():
    sizes = Counter()
    for line in builtin_file().read_text().splitlines():
        sizes[json.loads(line)["domain"]] += len(line)
    assert set(sizes) == set(SUBJECTS) and min(sizes.values()) > 300_000 and sizes.total() > 4e6
