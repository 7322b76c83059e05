"""Small random models and tokenizers, laid out as each family's are on the Hub."""

import json
from functools import cache

import torch
from helpers import sample_records
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from nexa_ds import Trainer, export

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Like Qwen3's, it shows the reasoning of the last turn alone, so a conversation's text does not grow by appending.
THINKING = CHATML.replace(
    "+ m.content +",
    "+ ('<think>' + (m.reasoning_content or '') + '</think>' if loop.last and m.role == 'assistant' else '')"
    " + m.content +",
)
HEADERS = (
    "{{ bos_token }}{% for m in messages %}{{ '<|head|>' + m.role + '\\n\\n' + m.content | trim + '<|eot|>' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|head|>assistant\\n\\n' }}{% endif %}"
)
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}{{ '[INST] ' + m.content + ' [/INST]' }}"
    "{% elif m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
    "{% else %}{{ raise_exception('no system role') }}{% endif %}{% endfor %}"
)
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TOKENIZERS = {"llama": "llama3", "mistral": "metaspace", "mixtral": "prepend", "qwen3": "qwen", "qwen3_moe": "qwen"}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SCALING = {
    "llama": LLAMA3 | {"original_max_position_embeddings": 32},
    "mistral": YARN,
    "mixtral": {"type": "linear", "factor": 2.0},
    "qwen3": YARN,
    "qwen3_moe": YARN,
}
SHORT = {"nexa.batch.tokens": 256, "nexa.batch.seq_len": 64, "bf16.enabled": False, "nexa.batch.adaptive": False}
TEXT = "The beam heats 12 [MOL] cells.\n\nA quantum  wave moves, the polar ion binds: x² = ½ 酶. " * 2
TURNS = [
    {"role": role, "content": content}
    for role, content in (("user", "The cell?"), ("assistant", "It divides."), ("user", "Why"), ("assistant", "energy"))
]


def _bytes(digits, special, **options):
    backend = Tokenizer(models.BPE(**options))
    split = pre_tokenizers.Split(Regex(WORDS % digits), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator([one["text"] for one in sample_records()] + ["1984 2026"] * 99, trainer)
    backend.add_special_tokens(special)
    return backend


def _pieces(prepends):
    """SentencePiece, as transformers converts it: any two parts of a token merge, in the order of the results."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(
        [one["text"].replace("\n", " ") for one in sample_records()], trainers.BpeTrainer(vocab_size=170)
    )
    learned = sorted(learner.get_vocab(), key=learner.token_to_id)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned]
    pairs = [(token[:cut], token[cut:]) for token in learned for cut in range(1, len(token))]
    vocabulary, merges = dict(map(reversed, enumerate(tokens))), [pair for pair in pairs if set(pair) <= set(learned)]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    if prepends:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(tokens[:3])
    return backend


@cache
def tokenizer_of(kind, has_template=True):
    if kind == "qwen":
        backend = _bytes(r"\p{N}", ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
        backend.normalizer = normalizers.NFC()
        backend.add_tokens(["<think>", "</think>"])
        roles, template = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}, THINKING
    elif kind == "llama3":
        backend = _bytes(r"\p{N}{1,3}", ["<|begin|>", "<|end|>", "<|head|>", "<|eot|>"], ignore_merges=True)
        roles, template = {"bos_token": "<|begin|>", "eos_token": "<|end|>"}, HEADERS
    else:
        backend = _pieces(kind == "prepend")
        roles, template = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}, INST
    if start := roles.get("bos_token"):
        special = [(start, backend.token_to_id(start))]
        backend.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=special)
    backend.add_special_tokens(["[MOL]"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template if has_template else None, **roles)


def open_model(folder, family="llama", scaled=False, tied=False, tokenizer=None, **settings):
    """With `scaled` it is also sharded, in bf16, and in the spelling of transformers 4."""
    tokenizer = tokenizer or tokenizer_of(TOKENIZERS[family])
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"num_key_value_heads": 2, "head_dim": 16 if scaled else 8, "max_position_embeddings": 256}
    shape |= {"vocab_size": len(tokenizer) + 5, "tie_word_embeddings": tied, "rms_norm_eps": 1e-5}
    shape |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    shape |= {
        "mistral": {"sliding_window": 64},
        "mixtral": {"num_local_experts": 4},
        "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    }.get(family, {})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | settings))
    for param in model.parameters():
        param.data.normal_(*((0, 0.2) if param.ndim > 1 else (1, 0.2)))
    model.to(torch.bfloat16 if scaled else torch.float32).save_pretrained(
        folder, max_shard_size=40_000 if scaled else "1GB"
    )
    tokenizer.save_pretrained(folder)
    if scaled:
        edit_config(folder, rope_parameters=None, dtype=None, torch_dtype="bfloat16")
        edit_config(folder, rope_theta=500.0, rope_scaling=SCALING[family])
    return folder


def edit_config(folder, **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    removed = [key for key, value in changes.items() if value is None]
    (folder / "config.json").write_text(json.dumps({key: settings[key] for key in settings if key not in removed}))


def untrained_run(source, data, out, config="upcycle", **overrides):
    """A run of one step, too small to change it."""
    Trainer(
        config,
        data=data,
        out=out,
        steps=1,
        init_from=source,
        overrides=SHORT | {"nexa.optimizer.lr": 1e-12} | overrides,
    ).train()
    return out


def untrained_export(source, data, folder):
    return export(untrained_run(source, data, folder / "run"), folder / "export")


@torch.no_grad()
def stock_logits(folder, text=TEXT):
    ids = AutoTokenizer.from_pretrained(folder)(text).input_ids
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([ids])).logits[0]
