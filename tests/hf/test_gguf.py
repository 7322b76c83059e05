import json
import shutil
from copy import deepcopy

import gguf
import pytest
from families import TESTED, UNTESTED, family_model
from helpers import nexa, write_jsonl
from llama_cpp import assert_same_ids, documents, largest_error, needs_llama_cpp, perplexities, served
from open_models import CHATML, LLAMA3, TOKENIZERS, WORDS, YARN, edit_config, tokenizer_of
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from nexa_ds import Generator, Trainer, export, prepare
from nexa_ds.errors import InputError
from nexa_ds.model.families import FAMILIES
from nexa_ds.tokenizer.tokenizer import train_tokenizer

SLIDING, FULL = "sliding_attention", "full_attention"
PLAIN = {"rope_type": "default", "rope_theta": 300.0}
WIDE = {"sliding_window": 64}  # the context of the comparison, which llama.cpp is cut to
EVERY_THIRD = {"sliding_window": 16, "num_hidden_layers": 4, "layer_types": [SLIDING, SLIDING, FULL, SLIDING]}
GEMMA = EVERY_THIRD | {"query_pre_attn_scalar": 32}
GEMMA["rope_parameters"] = {SLIDING: PLAIN, FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0}}
ADDED = {"num_experts_per_tok": 1, "tie_word_embeddings": True}
ADDED_GLM = ADDED | {"first_k_dense_replace": 0, "n_group": 1, "n_routed_experts": 3, "partial_rotary_factor": 1.0}
CASES = TESTED | {
    "glm4-moe-top1": TESTED["glm4-moe"],
    "glm4-moe-top1-plain": TESTED["glm4-moe"],
}
# For each case, a kind of tokenizer, and the changes that leave its settings as unusual as llama.cpp allows.
RUNS = {
    "llama3": ("llama3", {}),
    "smollm2": ("smollm", {"rope_parameters": YARN | {"beta_fast": 2, "attention_factor": 1.4}}),
    "mistral": ("prepend", WIDE),
    "ministral": ("llama3", WIDE),
    "smollm3": ("llama3", {"num_hidden_layers": 4, "layer_types": [FULL] * 4, "no_rope_layers": [1, 1, 1, 0]}),
    "qwen2.5": ("qwen", WIDE | {"rope_parameters": YARN}),
    "qwen3": ("qwen", WIDE),
    "gemma3": ("gemma", GEMMA),
    "gemma3-multimodal": ("gemma", GEMMA),
    "phi3": ("phi3", WIDE),
    "phi4": ("o200k", {}),
    "olmo2": ("cl100k", {"rope_parameters": PLAIN, "rms_norm_eps": 0.01}),
    "olmo3": ("cl100k", EVERY_THIRD | {"rope_parameters": {SLIDING: PLAIN, FULL: PLAIN | YARN}}),
    "granite": ("smollm", {"attention_bias": True, "mlp_bias": True}),
    "mixtral": ("prepend", WIDE),
    "qwen3-moe": ("qwen", {"mlp_only_layers": [], "attention_bias": False, "norm_topk_prob": True}),
    "olmoe": ("neox", {"clip_qkv": None, "num_key_value_heads": 4, "tie_word_embeddings": True}),
    "glm4-moe": ("llama3", {}),
    "glm4-moe-top1": ("smollm", ADDED_GLM),
    "glm4-moe-top1-plain": ("smollm", ADDED_GLM | {"attention_bias": False, "use_qk_norm": False}),
    "granite-shared": (
        "llama3",
        ADDED | TESTED["llama3"][1] | {"num_local_experts": 3, "intermediate_size": 32, "shared_intermediate_size": 96},
    ),
}
_UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_END = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = rf"{_UPPER}*{_LOWER}+{_END}|{_UPPER}+{_LOWER}*{_END}|"
O200K += r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def byte_level(kind, template=CHATML):
    """As SmolLM2's and Granite 3's, OLMoE's, OLMo 2's, or Phi-4-mini's, whose markers take the spaces after them."""
    words, only_bytes = pre_tokenizers.ByteLevel(False), pre_tokenizers.ByteLevel(False, use_regex=False)
    steps = {
        "smollm": [pre_tokenizers.Digits(True), words],
        "neox": [words],
        "cl100k": [pre_tokenizers.Split(Regex(WORDS % r"\p{N}{1,3}"), "removed", True), only_bytes],
        "o200k": [pre_tokenizers.Split(Regex(O200K), "removed", True), only_bytes],
    }
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps[kind])
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=words.alphabet(), show_progress=False)
    backend.train_from_iterator(documents(), trainer)
    markers = [AddedToken(name, rstrip=kind == "o200k") for name in ("<|im_start|>", "<|im_end|>")]
    backend.add_special_tokens(["<|endoftext|>", *markers])
    if kind == "neox":
        backend.add_tokens(["  ", "   "])
    if kind == "o200k" and template == CHATML:
        template = CHATML.replace("<|im_end|>\\n", "<|im_end|>")
    roles = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **roles)


def sentencepiece(kind):
    """As Gemma's, with runs of white space as added tokens, or Phi-3's, whose markers take the spaces after them."""
    definition = json.loads(tokenizer_of("prepend").backend_tokenizer.to_str()) | {"added_tokens": []}
    definition["model"]["vocab"]["▁▁"] = len(definition["model"]["vocab"])
    definition["model"]["merges"].append(["▁", "▁"])
    backend = Tokenizer.from_str(json.dumps(definition))
    markers = [AddedToken(name, rstrip=kind == "phi3") for name in ("</s>", "<|im_start|>", "<|im_end|>")]
    backend.add_special_tokens(["<unk>", "<s>", "<|endoftext|>", *markers])
    if kind == "gemma":
        backend.normalizer = normalizers.Replace(" ", "▁")
        backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        backend.add_tokens([AddedToken(run, normalized=False) for run in ("\n", "\n\n", "▁▁")])
    roles = {"bos_token": "<s>", "eos_token": "<|im_end|>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="{{ bos_token }}" + CHATML, **roles)


def tokenizer_like(kind):
    if kind in ("gemma", "phi3"):
        return sentencepiece(kind)
    return tokenizer_of(kind) if kind in TOKENIZERS.values() else byte_level(kind)


def model_of(folder, case, tokenizer=None, **changes):
    kind, settings = CASES[case]
    return family_model(folder, kind, deepcopy(settings | RUNS[case][1] | changes), tokenizer)


def formats_in(file):
    return {tensor.name.removesuffix(".weight"): tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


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


@pytest.mark.parametrize("tied", [False, True])
def test_q4_0_keeps_the_head_in_8_bits(tmp_path, tied):
    model = model_of(tmp_path / "model", "llama3", tie_word_embeddings=tied)
    file = export(model, tmp_path / "model.gguf", dtype="q4_0")
    formats = formats_in(file)
    assert [formats["token_embd"], formats.get("output")] == (["Q8_0", None] if tied else ["Q4_0", "Q8_0"])
    assert [formats["blk.0.attn_q"], formats["blk.0.attn_norm"]] == ["Q4_0", "F32"]
    up = next(one for one in gguf.GGUFReader(file).tensors if one.name == "blk.1.ffn_up.weight")
    expected = load_file(model / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    assert abs(gguf.dequantize(up.data, up.tensor_type) - expected).max() <= abs(expected).max() / 8


def test_only_the_same_open_model_replaces_its_file(tmp_path):
    model = model_of(tmp_path / "model", "llama3")
    file = export(model, export(model, tmp_path / "model.gguf", dtype="q4_0"))
    weights = load_file(model / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"] * 2}, model / "model.safetensors")
    with pytest.raises(InputError, match="--overwrite"):
        export(model, file)


@pytest.mark.parametrize(
    ("case", "setting", "value"),
    [
        ("llama3", "hidden_act", "gelu"),
        ("smollm3", "no_rope_layers", [1, 0, 1, 1]),
        ("qwen2.5", "rope_parameters", YARN | {"beta_fast": 8}),
        ("qwen3", "rope_parameters", LLAMA3 | {"original_max_position_embeddings": 32}),
        ("qwen3", "attention_bias", True),
        ("gemma3", "query_pre_attn_scalar", 12),
        ("gemma3", "layer_types", [FULL, SLIDING, SLIDING, FULL]),
        ("olmo3", "rope_parameters", {SLIDING: PLAIN, FULL: PLAIN | {"rope_theta": 900.0}}),
        ("phi3", "head_dim", 32),
        ("granite", "residual_multiplier", 0.0),
        ("qwen3-moe", "mlp_only_layers", [0]),
        ("olmoe", "clip_qkv", 1.5),
        ("olmoe", "norm_topk_prob", True),
    ],
)
def test_a_setting_that_llama_cpp_lacks_is_refused_by_name(tmp_path, case, setting, value):
    with pytest.raises(InputError, match=f"would compute something else: {setting}"):
        export(model_of(tmp_path / "model", case, **{setting: value}), tmp_path / "model.gguf")
    assert not (tmp_path / "model.gguf").exists()


def test_an_untested_family_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="this is gemma2"):
        export(family_model(tmp_path / "model", *UNTESTED["gemma2"]), tmp_path / "model.gguf")


@pytest.mark.parametrize(("case", "context"), [("qwen3", 64), ("phi4", 192), ("olmo3", 256), ("smollm3", 256)])
def test_the_context_is_cut_to_what_llama_cpp_computes(tmp_path, capsys, case, context):
    fields = gguf.GGUFReader(export(model_of(tmp_path / "model", case), tmp_path / "model.gguf")).fields
    assert fields[f"{FAMILIES[CASES[case][0]].gguf}.context_length"].contents() == context
    assert (f"context is {context} tokens" in "".join(capsys.readouterr())) == (context < 256)


def test_markers_that_strip_spaces_are_refused_if_the_template_has_some(tmp_path, capsys):
    export(model_of(tmp_path / "tight", "phi4", byte_level("o200k")), tmp_path / "tight.gguf")
    assert "keeps the spaces" in "".join(capsys.readouterr())
    with pytest.raises(InputError, match=r"keeps the spaces.*--inexact-tokenizer"):
        export(model_of(tmp_path / "spaced", "phi4", byte_level("o200k", CHATML + " ")), tmp_path / "spaced.gguf")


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
def test_llama_cpp_runs_upcycled_models(upcycled, tmp_path, family):
    for folder, name in ((upcycled(family, True), "run"), (upcycled(family, False, True), "source")):
        file = export(folder / name, tmp_path / f"{name}.gguf", inexact_tokenizer=family == "mistral")
        theirs, ours = perplexities(file, Generator(folder / name), "\n".join(documents()))
        assert theirs == pytest.approx(ours, rel=0.002)
    assert_same_ids(file, folder / "source", with_turns=family != "mistral")


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_computes_what_the_stock_class_does(tmp_path, case):
    model, text = model_of(tmp_path / "model", case, tokenizer_like(RUNS[case][0])), "\n".join(documents())
    file = export(model, tmp_path / "phi3.gguf")  # a name that llama.cpp would take for a kind of tokenizer
    theirs, ours = perplexities(file, Generator(model, "float32"), text, chunks=4)
    # In 32 bits, so that rounding sends no token to another expert.
    error = largest_error(export(model, tmp_path / "exact.gguf", dtype="float32"), model, text)
    print(f"{case}: perplexity {theirs / ours - 1:+.3%}, log probability {error:.5f}")
    assert theirs == pytest.approx(ours, rel=0.002) and error < 0.003
    assert_same_ids(file, model, with_turns=RUNS[case][0] != "prepend")


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("case", "setting", "value"),
    [
        ("gemma3", "sliding_window", 17),
        ("gemma3", "final_logit_softcapping", 4.0),
        ("phi4", "max_position_embeddings", 192),  # which scales attention
        ("granite", "attention_multiplier", 0.125),
        ("glm4-moe", "topk_group", 2),
    ],
)
def test_the_comparison_notices_one_wrong_setting(tmp_path, case, setting, value):
    file = export(model_of(tmp_path / "model", case), tmp_path / "model.gguf", dtype="float32")
    edit_config(tmp_path / "model", **{setting: value})
    assert largest_error(file, tmp_path / "model", "\n".join(documents())) > 0.006


@pytest.mark.slow
@needs_llama_cpp
def test_gemmas_runs_of_spaces_are_printed_as_spaces(tmp_path):
    tokenizer = sentencepiece("gemma")
    with served(export(model_of(tmp_path / "model", "gemma3", tokenizer), tmp_path / "model.gguf")) as post:
        assert post("detokenize", tokens=tokenizer.convert_tokens_to_ids(["a", "▁▁", "a"]))["content"] == "a  a"
