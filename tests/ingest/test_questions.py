"""`prepare`, `eval` and `--decontaminate` read the same questions from a benchmark, as it is published."""

import csv
import io
import json
from collections import Counter

import pyarrow.parquet
import pytest
from papers import Made, write

from nexa_ds import InputError
from nexa_ds.corpus.trained import TRAINED
from nexa_ds.ingest.choices import QuestionFields, question_fields
from nexa_ds.ingest.documents import Reading, read_file
from nexa_ds.ingest.fields import Fields, as_settings
from nexa_ds.ingest.inputs.listing import find_sources
from nexa_ds.ingest.questions import check_unseen, read_benchmarks

GASES = ["neon", "argon", "radon", "xenon"]
QUIZ = [(f"Which gas, of these,\nfills lamp number {number}?", GASES, number % 4) for number in range(40)]


def wrong(choices, right):
    return choices[:right] + choices[right + 1 :]


def numbered(pattern, texts, ends="1234"):
    return {pattern.format(end): text for end, text in zip(ends, texts, strict=False)}


# Each gives a record from a question, its choices and the index of the right one.
PUBLISHED = {
    "mmlu.csv": lambda q, c, r: [q, *c, "ABCD"[r]],
    "mmlu.parquet": lambda q, c, r: {"question": q, "subject": "gases", "choices": c, "answer": r},
    "arc.jsonl": lambda q, c, r: {
        "question": {
            "stem": q,
            "choices": [{"text": text, "label": label} for text, label in zip(c, "ABCD", strict=True)],
        },
        "answerKey": "ABCD"[r],
    },
    "arc.parquet": lambda q, c, r: {
        "question": q,
        "choices": {"text": c, "label": list("1234" if r == 1 else "ABCD")},
        "answerKey": "A2CD"[r],
    },
    "gpqa.csv": lambda q, c, r: (
        {"Pre-Revision Question": "Old?", "Pre-Revision Incorrect Answer 1": "air", "Question": q}
        | {"Correct Answer": c[r] + "\n"}
        | numbered("Incorrect Answer {}", wrong(c, r))
    ),
    "sciq.json": lambda q, c, r: (
        {"question": q, "correct_answer": c[r], "support": ""} | numbered("distractor{}", wrong(c, r), "312")
    ),
    "medmcqa.jsonl": lambda q, c, r: {"question": q, "cop": r + 1} | numbered("op{}", c, "abcd"),
    "medmcqa.parquet": lambda q, c, r: {"question": q, "cop": r, "choice_type": "one"} | numbered("op{}", c, "abcd"),
    "agieval.jsonl": lambda q, c, r: {
        "passage": None,
        "question": q,
        "options": [f"({letter}){text}" for letter, text in zip("ABCD", c, strict=True)],
        "label": "ABCD"[r] if r else ["A"],
        "answer": None,
    },
    "from_0.csv": lambda q, c, r: {"question": q, "answer": r} | numbered("choice{}", c, "0123"),
    "from_1.jsonl": lambda q, c, r: {"question": q, "options": c, "answer": r + 1},
    "from_1.tsv": lambda q, c, r: {"Question": q, "Answer": f"{r + 1}.0"} | numbered("Option {}", c),
    "gold.jsonl": lambda q, c, r: {"query": q, "choices": c, "gold": [r]},
}
NAMED = {
    "list.jsonl": (
        lambda q, c, r: {"item": {"ask": q}, "endings": c, "key": r},
        {"question_field": "item.ask", "choices_field": "endings", "answer_field": "key"},
    ),
    "columns.csv": (
        lambda q, c, r: {"Frage": q, "Richtig": r + 1} | numbered("Wahl {}", c),
        {"question_field": "Frage", "choices_field": [f"Wahl {n}" for n in "1234"], "answer_field": "Richtig"},
    ),
    "foils.jsonl": (
        lambda q, c, r: {"question": q, "truth": c[r], "foils": wrong(c, r)},
        {"answer_field": "truth", "distractor_field": "foils"},
    ),
}
LAYOUTS = {name: (layout, {}) for name, layout in PUBLISHED.items()} | NAMED


def saved(folder, name, records):
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / name)
        return folder / name
    if name.endswith("sv"):
        rows = [records[0], *(one.values() for one in records)] if isinstance(records[0], dict) else records
        csv.writer(out := io.StringIO(), delimiter="\t" if name.endswith(".tsv") else ",").writerows(rows)
        records = out.getvalue()
    return write(folder, {name: json.dumps(records) if name.endswith(".json") else records}) / name


def fields_of(options):
    flags = ("question_field", "choices_field", "answer_field", "distractor_field", "answers_from")
    return question_fields(*map(options.get, flags))


def scored(file, notify=print, **options):
    return read_benchmarks([str(file)], notify, fields_of(options)).with_choices[file.stem]


def trained(file, notify=print, **options):
    """Each prompt and reply that `prepare --skip-broken` makes."""
    reading = Reading(Fields(questions=fields_of(options)), skip_broken=True)
    read = read_file(find_sources([str(file)], print)[0], reading, notify, None)
    return [[message["content"] for message in one.outcome.messages] for one in read if hasattr(one.outcome, "text")]


@pytest.mark.parametrize("name", LAYOUTS)
def test_eval_and_prepare_read_the_same_questions(tmp_path, name):
    layout, options = LAYOUTS[name]
    file = saved(tmp_path, name, [layout(*one) for one in QUIZ])
    both = zip(QUIZ, scored(file, **options), trained(file, **options), strict=True)
    for (asked, choices, right), question, (prompt, reply) in both:
        assert question.prompt == f"Question: {asked}\nAnswer:" and sorted(question.choices) == sorted(choices)
        assert question.choices[question.answer] == choices[right]
        lines = prompt.removeprefix(asked + "\n").splitlines()
        assert [line[3:] for line in lines] == list(question.choices)
        assert reply in (lines[question.answer], lines[question.answer][0])


@pytest.mark.parametrize("name", ["mmlu.csv", "arc.jsonl", "gpqa.csv", "list.jsonl", "columns.csv"])
def test_decontaminate_finds_them_too(tmp_path, name):
    layout, options = LAYOUTS[name]
    file = saved(tmp_path, name, [layout(*one) for one in QUIZ])
    data = saved(tmp_path, "data.jsonl", [{"text": f"We ask: {QUIZ[7][0]}"}, {"text": "A clean text."}])
    assert Made(data, tmp_path / "out", decontaminate=file, **options).texts == ["A clean text."]


def test_a_benchmark_with_named_fields_is_known_once_it_is_trained_on(tmp_path):
    layout, options = NAMED["columns.csv"]
    file = saved(tmp_path, "a.csv", [layout(*one) for one in QUIZ])
    made = Made(file, tmp_path / "out", **options)
    with pytest.raises(InputError, match="was trained on the benchmark"):
        check_unseen([str(file)], [made.path / TRAINED], "It", fields_of(options))


def test_distractors_are_shuffled_alike_in_every_layout(tmp_path):
    quiz = [(asked, choices, 0) for asked, choices, _ in QUIZ]
    gpqa, sciq = (
        scored(saved(tmp_path, name, [PUBLISHED[name](*one) for one in quiz])) for name in ("gpqa.csv", "sciq.json")
    )
    places = Counter(question.answer for question in gpqa)
    assert gpqa == sciq and len(places) == 4 and max(places.values()) < len(quiz) / 2


@pytest.mark.parametrize("above", ["", "sep=;\n", "Gases, 2026;;\n;;\n"])
def test_mmlu_as_a_spreadsheet_saves_it(tmp_path, above):
    file = (
        write(tmp_path, {"a.csv": above + "Which is a noun?;text;the;of;and;a;\nAnd this?;to;by;;gas;D;\n"}) / "a.csv"
    )
    assert [question.choices[question.answer] for question in scored(file)] == ["text", "gas"]


def test_sciqs_support_is_the_passage(tmp_path):
    file = saved(tmp_path, "a.jsonl", [PUBLISHED["sciq.json"]("Which?", GASES, 0) | {"support": "It glows."}])
    assert scored(file)[0].prompt == "It glows.\nQuestion: Which?\nAnswer:"
    assert trained(file)[0][0].startswith("It glows.\n\nWhich?\nA. ")


@pytest.mark.parametrize(
    ("name", "right", "options", "expected"),
    [
        ("medmcqa.jsonl", 1, {}, "argon"),
        ("medmcqa.parquet", 1, {}, "argon"),
        ("from_0.csv", 2, {}, "radon"),
        ("from_1.jsonl", 1, {"answers_from": 1}, "argon"),
        ("from_1.tsv", 1, {"answers_from": 1}, "argon"),
    ],
)
def test_where_both_ways_to_count_fit_the_layout_or_the_flag_decides(tmp_path, name, right, options, expected):
    file, notices = saved(tmp_path, name, [PUBLISHED[name]("Which?", GASES, right)]), []
    assert GASES[scored(file, notices.append, **options)[0].answer] == expected == trained(file, **options)[0][1][3:]
    assert any("--answers-from" in notice for notice in notices) != bool(options)


@pytest.mark.parametrize("read", [scored, trained])
def test_a_file_that_counts_both_ways_is_refused_whole(tmp_path, read):
    records = [{"question": "Which?", "choices": GASES, "answer": answer} for answer in [1] * 300 + [0, 4]]
    with pytest.raises(InputError, match=r"line 301 counts the choices from 0, and that on line 302 from 1.*--answers"):
        read(saved(tmp_path, "a.jsonl", records))
    with pytest.raises(InputError, match=r"could be an index from 0 or an index from 1.*--answers-from"):
        read(saved(tmp_path, "a.tsv", [PUBLISHED["from_1.tsv"]("Which?", GASES, 1)]))


def test_questions_without_one_right_answer_are_counted_and_not_scored(tmp_path):
    records = [{"question": "Which?", "options": GASES, "label": label} for label in ("B", ["A", "C"], "A D", [], -1)]
    notices = []
    assert [question.answer for question in scored(saved(tmp_path, "a.jsonl", records), notices.append)] == [1]
    assert "left out 4 of 5 questions" in notices[0]
    with pytest.raises(InputError, match="without its key"):
        scored(saved(tmp_path, "a.jsonl", records[-1:]))


def test_a_mistyped_name_is_refused_or_said(tmp_path):
    file, notices = saved(tmp_path, "a.jsonl", [{"question": "Which?", "choices": GASES, "answer": "B"}]), []
    for read in (scored, trained):
        with pytest.raises(InputError, match=r"no field 'kye'.*--answer-field"):
            read(file, question_field="question", answer_field="kye")
        read(file, notices.append, answer_field="kye")
    assert notices == [f"{file} has no field kye, so it is read by the usual names."] * 2
    with pytest.raises(InputError, match="exclude each other"):
        fields_of({"choices_field": "a", "distractor_field": "b"})


def test_the_flags_change_a_corpus_identity_only_if_they_are_given():
    released = {"text": (), **dict.fromkeys(["domain_field", "domain", "prompt", "response", "reasoning"])}
    assert as_settings(Reading())["fields"] == released
    assert as_settings(Fields(questions=QuestionFields(answers_from=0))) != released
