import json
import shutil

import gguf
import pytest
from helpers import nexa, write_jsonl
from llama_cpp import assert_same_ids, documents, needs_llama_cpp, perplexities
from open_models import TOKENIZERS, edit_config
from safetensors.numpy import load_file

from nexa_ds import Generator, Trainer, export, prepare
from nexa_ds.errors import InputError
from nexa_ds.tokenizer.tokenizer import train_tokenizer


def test_the_file_holds_the_weights_in_the_format_asked_for(exported, expert_parallel, tmp_path):
    out, weights = tmp_path / "model", load_file(exported / "model.safetensors")
    for dtype, kinds, error in (("float16", ["F16", "F16"], 1e-4), ("Q8_0", ["Q8_0", "F16"], 1e-3)):
        export(expert_parallel, out, format="gguf", dtype=dtype)  # the second replaces the first
        tensors = {one.name: one for one in gguf.GGUFReader(out).tensors}
        up, down = (tensors[f"blk.1.ffn_{name}_exps.weight"] for name in ("up", "down"))
        assert [up.tensor_type.name, down.tensor_type.name] == kinds  # rows of 24 fill no block
        expected = weights["model.layers.1.mlp.experts.5.up_proj.weight"]
        assert abs(gguf.dequantize(up.data, up.tensor_type)[5] - expected).max() < error
    assert list(tmp_path.iterdir()) == [out]


def test_what_cannot_be_written_is_refused(exported, upcycled, tmp_path):
    def refusal(model, out=tmp_path / "out/model.gguf", **options):
        with pytest.raises(InputError) as error:
            export(model, out, **options)
        assert not list(tmp_path.glob("out/*"))
        return str(error.value)

    assert "--inexact-tokenizer" in refusal(upcycled("mistral") / "run")
    assert "--format gguf" in refusal(exported, tmp_path / "out/model", dtype="q8_0")
    model = shutil.copytree(exported, tmp_path / "model")
    assert "a folder" in refusal(model, model, format="gguf")
    assert "not an earlier export" in refusal(model, model / "README.md", format="gguf")
    definition = json.loads((model / "tokenizer.json").read_text())
    capitals = {"type": "Split", "pattern": {"Regex": "[A-Z](?=[A-Z])"}, "behavior": "Isolated", "invert": False}
    definition["pre_tokenizer"]["pretokenizers"].insert(0, capitals)
    (model / "tokenizer.json").write_text(json.dumps(definition))
    assert "does not know ([A-Z](?=[A-Z])" in refusal(model)
    edit_config(model, norm_topk_prob=False)
    assert "norm_topk_prob" in refusal(model)


def test_runs_of_capitals_stay_a_token_a_letter():
    tokenizer = train_tokenizer(["DNA and RNase in DNA, Dna"] * 50, 300, residues=True)
    pieces = [tokenizer.decode([token]) for token in tokenizer.encode("MDNADNARN DNA RNase")]
    assert pieces == [*"MDNADNARN", " D", "N", "A", " R", "Nase"]


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpp_runs_tiny(tmp_path):
    (tmp_path / "chains.fasta").write_text(">a\nMKVDNADNA\n")
    text = write_jsonl(tmp_path / "text.jsonl", documents(400)[100:])
    Trainer(
        "tiny",
        prepare([text, tmp_path / "chains.fasta"], tmp_path / "corpus", vocab_size=900),
        tmp_path / "run",
        40,
        {"nexa.batch.tokens": 1024},
    ).train()
    for dtype in ("float16", "q8_0"):
        nexa("export", tmp_path / "run", "--out", tmp_path / "tiny.gguf", "--format", "gguf", "--dtype", dtype)
        theirs, ours = perplexities(tmp_path / "tiny.gguf", Generator(tmp_path / "run"), "\n".join(documents()))
        assert theirs == pytest.approx(ours, rel=0.01) and ours < 100
    assert_same_ids(tmp_path / "tiny.gguf", tmp_path / "corpus")


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("family", TOKENIZERS)
def test_llama_cpp_runs_each_family(upcycled, tmp_path, family):
    for folder, name in ((upcycled(family, True), "run"), (upcycled(family, False, True), "source")):
        file = export(folder / name, tmp_path / f"{name}.gguf", inexact_tokenizer=family == "mistral")
        theirs, ours = perplexities(file, Generator(folder / name), "\n".join(documents()))
        assert theirs == pytest.approx(ours, rel=0.002)
    assert_same_ids(file, folder / "source", with_turns=family != "mistral")
