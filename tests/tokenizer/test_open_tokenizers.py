import copy
import shutil

import pytest
from helpers import write_jsonl
from open_models import CHATML, HEADERS, INST, TEXT, TURNS, open_model, tokenizer_of, untrained_export, untrained_run
from transformers import AutoTokenizer, GenerationConfig

from nexa_ds import Generator, Sampling, evaluate, prepare
from nexa_ds.corpus.store import Corpus
from nexa_ds.errors import InputError
from nexa_ds.tokenizer.tokenizer import load_tokenizer

KINDS = ["llama3", "qwen", "metaspace", "prepend"]


def encoded(folder, tokenizer, record):
    """Returns the ids of the record's document, and the text that is trained on."""
    tokenizer.save_pretrained(folder / "tokenizer")
    made = prepare(write_jsonl(folder / "a.jsonl", [record]), folder / "corpus", tokenizer=folder / "tokenizer")
    (chunk,) = Corpus([made]).split("train", 512).read_slot(0, 0)
    return chunk.tokens.tolist(), tokenizer.decode(chunk.labels[chunk.labels >= 0])


@pytest.mark.parametrize("kind", KINDS)
def test_a_document_has_the_ids_that_a_server_gives(tmp_path, kind):
    tokenizer = tokenizer_of(kind)
    ids, _ = encoded(tmp_path, tokenizer, {"text": TEXT})
    assert ids == [*tokenizer(TEXT).input_ids, tokenizer.eos_token_id] and tokenizer.vocab["[MOL]"] in ids
    assert AutoTokenizer.from_pretrained(tmp_path / "corpus")(TEXT).input_ids == ids[:-1]
    spelled = load_tokenizer(tmp_path / "corpus").encode("<s> </s> <|eot|> <|begin|> <|im_start|> <|im_end|>")
    assert not set(spelled) & set(tokenizer.added_tokens_decoder)


@pytest.mark.parametrize(
    ("kind", "trained"),
    [
        ("llama3", "It divides.<|eot|><think>\nIt grows.\n</think>\nenergy<|eot|><|end|>"),
        ("qwen", "It divides.<|im_end|><think>It grows.</think>energy<|im_end|>"),
        ("metaspace", "It divides.</s> <think>\nIt grows.\n</think>\nenergy</s>"),
    ],
)
def test_a_conversation_has_the_ids_of_the_templates_text(tmp_path, kind, trained):
    tokenizer, thought = tokenizer_of(kind), {"role": "assistant", "content": "energy", "reasoning": "It grows."}
    ids, _ = encoded(tmp_path / "plain", tokenizer, {"messages": TURNS})
    expected = tokenizer.apply_chat_template(TURNS).input_ids
    assert ids == {"llama3": [*expected, tokenizer.eos_token_id], "qwen": expected[:-1]}.get(kind, expected)
    assert encoded(tmp_path, tokenizer, {"messages": [*TURNS[:3], thought]})[1] == trained


@pytest.mark.parametrize("kind", KINDS)
def test_a_base_model_gets_nexas_template_and_no_stray_space(tmp_path, kind):
    ids, trained = encoded(tmp_path, tokenizer_of(kind, has_template=False), {"prompt": "Why?", "response": "energy"})
    saved = AutoTokenizer.from_pretrained(tmp_path / "corpus")
    turns = [{"role": "user", "content": "Why?"}, TURNS[-1]]
    assert ids == saved.apply_chat_template(turns).input_ids and trained == "energy" + saved.eos_token
    asked = load_tokenizer(tmp_path / "corpus").chat_ids(turns[:1])
    assert asked == saved.apply_chat_template(turns[:1], add_generation_prompt=True).input_ids == ids[: len(asked)]
    assert (ids[0] == saved.bos_token_id) == (kind != "qwen")


def test_a_conversation_that_the_template_refuses_is_a_broken_record(tmp_path):
    with pytest.raises(InputError, match=r"a.jsonl:1: .*no system role.*--skip-broken"):
        encoded(tmp_path, tokenizer_of("metaspace"), {"messages": [{"role": "system", "content": "Hi"}, *TURNS]})


def with_template(kind, template):
    tokenizer = copy.deepcopy(tokenizer_of(kind))
    tokenizer.chat_template = template
    return tokenizer


LATE_SYSTEM = INST.replace("'[INST] ' +", "'[INST] ' + (messages[0].content + ' ' if loop.last else '') +").replace(
    "{{ raise_exception('no system role') }}", ""
)
OPENS_THINKING = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "assistant\\n", "assistant\\n<think>\\n"
)


@pytest.mark.parametrize(
    ("kind", "template", "trained"),
    [
        ("metaspace", LATE_SYSTEM, "It divides.</s> <think>\nR\n</think>\nenergy</s>"),
        ("qwen", OPENS_THINKING, "It divides.<|im_end|>R\n</think>\nenergy<|im_end|>"),
        ("llama3", CHATML, "It divides.<|im_end|><think>\nR\n</think>\nenergy<|im_end|><|end|>"),
    ],
    ids=["the system prompt only when asking", "reasoning opened by the prompt", "markers in plain text"],
)
def test_the_last_reply_follows_the_prompt_that_a_server_sends(tmp_path, kind, template, trained):
    tokenizer, history = with_template(kind, template), [{"role": "system", "content": "Be brief."}, *TURNS[:3]]
    ids, learned = encoded(tmp_path, tokenizer, {"messages": [*history, TURNS[3] | {"reasoning": "R"}]})
    asked = tokenizer.apply_chat_template(history, add_generation_prompt=True).input_ids
    assert ids[: len(asked)] == asked and "Be brief." in tokenizer.decode(ids) and learned == trained


def test_what_a_template_would_drop_is_refused(tmp_path):
    silent = with_template("metaspace", INST.replace("{{ raise_exception('no system role') }}", ""))
    with pytest.raises(InputError, match="leaves out message 1, of the system"):
        encoded(tmp_path, silent, {"messages": [{"role": "system", "content": "Hi"}, *TURNS]})
    with pytest.raises(InputError, match="tool_calls"):
        encoded(tmp_path, silent, {"messages": [TURNS[0], TURNS[1] | {"tool_calls": [{"name": "search"}]}]})


def test_a_template_keeps_the_tokens_that_it_names(raw, tmp_path):
    with_template("llama3", HEADERS.replace("'<|eot|>'", "eot_token")).save_pretrained(tmp_path / "plain")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "plain", extra_special_tokens={"eot_token": "<|eot|>"})
    exported = untrained_export(open_model(tmp_path / "source", tokenizer=tokenizer), raw, tmp_path)
    text = AutoTokenizer.from_pretrained(exported).apply_chat_template(TURNS, tokenize=False)
    assert text == tokenizer.apply_chat_template(TURNS, tokenize=False) and text.count("<|eot|>") == 4


def test_a_completion_keeps_its_first_space(upcycled):
    folder = upcycled("mistral") / "export"
    tokenizer, generator = AutoTokenizer.from_pretrained(folder), Generator(folder)
    results = generator.generate([f"The beam heats {number}" for number in range(40)], Sampling(1))
    spaced = [one for one in results if tokenizer.convert_ids_to_tokens(one.token_ids[0]).startswith("▁")]
    assert spaced
    for one in spaced:
        whole = tokenizer.decode(tokenizer(one.prompt).input_ids[1:] + one.token_ids)
        assert one.prompt + one.completion == whole == one.prompt + "".join(generator.stream(one.prompt, Sampling(1)))


def test_every_token_that_ends_a_reply_is_kept(raw, tmp_path):
    source, vocabulary = open_model(tmp_path / "source"), tokenizer_of("llama3").vocab
    GenerationConfig(eos_token_id=[vocabulary["<|end|>"], vocabulary["<|head|>"]]).save_pretrained(source)
    kept = GenerationConfig.from_pretrained(untrained_export(source, raw, tmp_path))
    assert kept.eos_token_id == [vocabulary[token] for token in ("<|end|>", "<|head|>", "<|eot|>")]
    assert kept.bos_token_id == vocabulary["<|begin|>"]


def test_a_corpus_that_was_encoded_otherwise_is_refused(upcycled, corpus, raw, tmp_path):
    source = upcycled("llama") / "source"
    other = shutil.copytree(source, tmp_path / "other")
    (other / "chat_template.jinja").write_text(CHATML)
    right, wrong = (prepare(raw, tmp_path / f"for-{one.name}", tokenizer=one) for one in (source, other))
    assert Corpus([right]).tokenizer_fingerprint == Corpus([wrong]).tokenizer_fingerprint
    unrecorded = shutil.copytree(right, tmp_path / "unrecorded") / "manifest.json"
    unrecorded.write_text(unrecorded.read_text().replace("encoding_fingerprint", "other").replace("checksums", "none"))
    unrecorded.with_name("checksums.bin").unlink()
    for data, what in (
        (corpus, "tokenizer"),
        (wrong, "chat template"),
        (unrecorded.parent, "encoding of added tokens"),
    ):
        with pytest.raises(InputError, match=f"another {what} than.*nexa prepare .*--tokenizer {source}$"):
            untrained_run(source, data, tmp_path / "run")
    with pytest.raises(InputError, match="another chat template"):
        Corpus([right, wrong])
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": f"Say {n}.", "response": f"{n}."} for n in range(9)])
    with pytest.raises(InputError, match="another chat template"):
        evaluate(source, prepare(chats, tmp_path / "chats", tokenizer=other))
    assert evaluate(source, wrong)["val_loss"] == pytest.approx(evaluate(source, right)["val_loss"])
    assert evaluate(source, right)["val_loss"] == pytest.approx(
        evaluate(upcycled("llama") / "run", seq_len=256)["val_loss"]
    )


def test_added_tokens_need_room_in_the_embedding(raw, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(source := open_model(tmp_path / "source"))
    tokenizer.add_tokens([f"[X{number}]" for number in range(9)])
    tokenizer.save_pretrained(source)
    with pytest.raises(InputError, match="resize_token_embeddings"):
        untrained_run(source, raw, tmp_path / "run")
