"""What a record says about its own use is followed: masks, reasoning, verdicts, quotes and indentation."""

import csv
import io

import pytest
from papers import Made, write

from nexa_ds import InputError
from nexa_ds.ingest.documents import Reading, read_file
from nexa_ds.ingest.inputs.listing import find_sources

ASK = {"role": "user", "content": "q"}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))


class Read:
    """A file's documents, with what is trained on in brackets; its unused fields; and its notices."""

    def __init__(self, folder, content, name="a.jsonl"):
        self.notices = []
        (source,) = find_sources([str(write(folder, {name: content}) / name)], print)
        read = list(read_file(source, Reading(), self.notices.append, None))
        self.texts = [one.outcome.text for one in read]
        self.shown = [
            "".join(f"[{span.text}]" if span.trained else span.text for span in one.outcome.spans) for one in read
        ]
        self.unused = [name for one in read for name in one.unused]


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("weight", 0, 1),
        ("loss_weight", 0.0, 1.0),
        ("train", False, True),
        ("training", False, None),
        ("masked", True, False),
        ("loss_mask", 0, 1),
        ("loss", False, True),
        ("Step-Loss-Mask", "0", "1"),
        ("trainable", "False", "yes"),
    ],
)
def test_a_reply_that_is_marked_is_not_trained_on(tmp_path, key, off, on):
    read = Read(tmp_path, [{"messages": [ASK | {key: off}, BAD | {key: off}, ASK, GOOD | {key: on}]}])
    assert read.shown == ["User:\nq\nAssistant:\nbad\nUser:\nq\nAssistant:\n[good]"] and not read.unused


def test_a_marked_part_masks_its_reply(tmp_path):
    marked = BAD | {"content": [{"type": "text", "text": "bad", "train": False}]}
    assert Read(tmp_path, [{"messages": [ASK, marked]}]).shown == ["User:\nq\nAssistant:\nbad"]


def test_keys_without_effect_are_named_once(tmp_path):
    reply = GOOD | {"weight": 0.5, "content": [{"type": "text", "text": "good", "source": "x"}], "refusal": None}
    read = Read(tmp_path, [{"messages": [ASK | {"name": "Ada", "train": True}, reply]}] * 2)
    assert read.unused == [f"{key} (in a message)" for key in ("name", "train", "weight", "source")]
    assert read.shown[0] == "User:\nq\nAssistant:\n[good]"


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (GOOD | {"mask": 1}, "Call it `train`"),
        (GOOD | {"train": "later"}, "neither true, false nor a number"),
        (GOOD | {"content": [{"type": "image", "text": None}]}, "part of the type 'image'"),
    ],
)
def test_a_message_that_is_unclear_is_refused(tmp_path, reply, message):
    with pytest.raises(InputError, match=message):
        Read(tmp_path, [{"messages": [ASK, reply]}])


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASK, GOOD | {"thinking": "why"}]},
        {"messages": [ASK, GOOD | {"reasoning": "why", "reasoning_content": "why"}]},
        {"messages": [ASK, {"role": "model", "parts": [{"text": "good"}], "thought": "why"}]},
        {"messages": [ASK, GOOD | {"content": [{"type": "thinking", "thinking": "why"}, "good"]}]},
        {
            "messages": [
                ASK | {"content": [{"type": "text", "value": "q"}]},
                GOOD | {"content": [{"type": "reasoning", "value": "why"}, {"type": "output_text", "text": "good"}]},
            ]
        },
        {"prompt": "q", "reasoning": None, "thinking": "why", "response": "good"},
    ],
)
def test_reasoning_and_typed_parts(tmp_path, record):
    read = Read(tmp_path, [record])
    assert read.shown == ["User:\nq\nAssistant:\n[<think>\nwhy\n</think>\ngood]"] and not read.unused


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": [{"prompt": "q", "completion": text, "label": text == "good"} for text in ("bad", "good")]},
        {"a.jsonl": [{"messages": [ASK, reply], "kto_tag": reply == GOOD} for reply in (BAD, GOOD)]},
        {"a.csv": "Question,Answer,Label\nq,bad,0\nq,good,1\n"},
    ],
)
def test_answers_that_are_labelled_bad_are_left_out(tmp_path, capsys, files):
    made = Made(write(tmp_path / "in", files), tmp_path / "out")
    said = capsys.readouterr().out
    assert made.texts == ["User:\nq\nAssistant:\ngood"] and "left out 1 answer(s)" in said and "not used" not in said


@pytest.mark.parametrize(
    "records",
    [
        [{"text": "t", "label": label} for label in (False, True)],
        [{"prompt": "q", "response": "a", "label": label} for label in (0, 1, 2)],
        [{"question": "q", "choices": ["x", "y"], "answer": "x", "label": 0}],
    ],
)
def test_a_class_is_no_verdict(tmp_path, records):
    read = Read(tmp_path, records)
    assert all(text.endswith("]") for text in read.shown) and read.unused == ["label"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "chosen": "good", "rejected": "bad"},
        {"input": "q", "chosen_response": "good", "rejected_response": "bad"},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "q", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"conversations": [ASK], "chosen": {"from": "gpt", "value": "good"}, "rejected": BAD},
        {"chosen": "\n\nHuman: q\n\nAssistant: good", "rejected": "\n\nHuman: q\n\nAssistant: bad"},
    ],
)
def test_only_the_chosen_answer_of_a_pair(tmp_path, record):
    read = Read(tmp_path, [record])
    assert read.shown == ["User:\nq\nAssistant:\n[good]"] and "only the chosen one" in read.notices[0]


@pytest.mark.parametrize(
    "texts",
    [
        ['"An open quote', "no quote", 'a pipe of 2"', "the last"],
        ['"Eureka," he said', '"Whole"', "the last"],
        ["the first", '"never closed', "the last"],
    ],
)
@pytest.mark.parametrize("row", ["{}\tx\n", "x\t{}\n"])
def test_a_tsv_file_without_quoting_keeps_its_rows(tmp_path, texts, row):
    assert Read(tmp_path, "".join(map(row.format, ["text", *texts])), "a.tsv").texts == texts


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_cells_keep_their_indentation_quotes_and_lines(tmp_path, name, delimiter):
    texts, out = ["    return x", '  say("a", "b")\n\tnext', '"Whole"', "one\ntwo"], io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    assert Read(tmp_path, out.getvalue(), name).texts == texts


@pytest.mark.parametrize("header", ["id, text", "id,text"])
def test_a_space_after_each_comma_is_no_indentation(tmp_path, header):
    assert Read(tmp_path, f'{header}\n1, "a, b"\n2, c\n', "a.csv").texts == ["a, b", "c"]
