"""`nexa study`: what it keeps of a writer's replies, and how it gets them."""

import json
import shutil
import threading
from collections import Counter

import pytest
from families import family_model
from helpers import NEXA, finish, free_port, nexa, start, wait_until
from llama_cpp import needs_llama_cpp, served
from studies import by_rule, made_up_study, records, writing

from nexa_ds import InputError, NexaError, export, prepare, study
from nexa_ds.corpus.store import Corpus
from nexa_ds.ingest.excerpts import Passage
from nexa_ds.material import general, prompts
from nexa_ds.material import study as module
from nexa_ds.material.facts import facts_of
from nexa_ds.material.pieces import hold_out
from nexa_ds.material.writers import Prompt, Written, open_writer

FILES = ("papers.jsonl", "material.jsonl", "general.jsonl", "exam.jsonl", "checks.jsonl", "nexa_study.json")
PASSAGE = Passage(
    "1", "ice.pdf", "Ice cores", "papers", "The core was drilled in 1998. It cooled by −2.5 K near Vostok."
)
FACT = list(facts_of(PASSAGE))[1]
SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    return made_up_study(tmp_path_factory.mktemp("study"))


def contents(folder):
    return {name: (folder / name).read_text() for name in FILES}


def test_every_passage_is_trained_on_and_no_held_out_question_is(done, tmp_path):
    passages, material = {one["id"]: one for one in records(done / "papers.jsonl")}, records(done / "material.jsonl")
    written = " ".join(file.read_text() for file in sorted((done.parent / "physics").iterdir()))
    assert " ".join(one["text"] for one in passages.values()).split() == written.split()
    assert {source for one in material for source in one["sources"]} == set(passages)
    assert {one["kind"] for one in material} == {"questions", "reading", "rewrite"}
    for one in (one for one in material if "messages" in one):
        for reply, source in zip(one["messages"][1::2], one["sources"], strict=True):
            assert reply["content"] in passages[source]["text"] and one["domain"] == passages[source]["domain"]
    exam, checks = records(done / "exam.jsonl"), records(done / "checks.jsonl")
    assert (len(exam), len(checks)) == (24, 12)
    for one in exam:
        assert one["answer"] in one["quotation"] in (done.parent / "physics" / one["paper"]).read_text()

    corpus = Corpus([prepare(f"optics={done}", tmp_path / "corpus", vocab_size=300)])
    assert corpus.domains == ["optics", "unlabelled"] and not list(corpus.documents("validation"))
    trained = "\n".join(corpus.tokenizer.decode(tokens) for _, tokens in corpus.documents("train"))
    assert all(one["text"] in trained for one in passages.values()) and "How large is" in trained
    assert not [one for one in exam + checks if one["question"] in trained]
    assert not {one["question"] for one in exam} & {one["question"] for one in checks}


@pytest.mark.parametrize(
    ("text", "is_cut", "outcome"),
    [
        ("Q: By how much did the core of 1998 cool?\nA: -2.5 K.", False, "-2.5 K"),
        ("1. Question: Where did it cool?\nAnswer: “near Vostok”\nQ: And wh", True, "near Vostok"),
        ("Q: By how much did it cool?\nA: 2.5 K", False, "does not hold the answer"),
        ("Q: By how much did it cool?\nA: 5 K", False, "does not hold the answer"),
        ("Q: Where did it cool in 1999?\nA: Vostok", False, "does not hold a number"),
        ("Q: Where did it cool for three years?\nA: Vostok", False, "does not hold a number"),
        ("Q: Where did it cool?\nA: near", True, "cut short"),
        ("Q: Which station is at Vostok?\nA: Vostok", False, "stands in the question"),
        ("Q: Which place does the text name?\nA: Vostok", False, "needs the text"),
        ("I cannot help with that.", False, "no question"),
        ("", False, "empty"),
    ],
)
def test_a_question_is_kept_only_if_its_source_supports_it(text, is_cut, outcome):
    try:
        assert prompts.checked_question(FACT, Written(text, is_cut)).answer == outcome
    except prompts.Dropped as reason:
        assert outcome in str(reason)


def test_a_question_whose_answer_is_dropped_is_trained_on_unless_its_fact_is_examined():
    drilled, cooled = facts_of(PASSAGE)
    checked = [prompts.Asked(cooled, "Where did it cool?", "Vostok")]
    asked = (drilled, "When was it drilled?"), (cooled, "In which place did it cool?"), (drilled, "Where did it cool?")
    wrong = [prompts.question_alone(fact, Written(f"Q: {text}\nA: 7", False)) for fact, text in asked]
    assert hold_out(checked, [], wrong) == (checked, [], [(drilled, "When was it drilled?", "")])


def test_a_rewrite_keeps_only_whole_sentences_that_its_source_supports():
    text = "Sure, here is another version. In 1998 the core was drilled. Near Vostok it cooled by"
    assert prompts.checked_rewrite(PASSAGE, Written(text, True)) == "In 1998 the core was drilled."
    with pytest.raises(prompts.Dropped, match="a number"):
        prompts.checked_rewrite(PASSAGE, Written("The core near Vostok cooled by 2.5 K.", False))


def test_a_long_sentence_is_cut_into_clauses_that_show_the_cut():
    first, second = "Although " + "cold ice " * 8 + "flows,", "it does not " + "melt or " * 7 + "break."
    facts = list(facts_of(PASSAGE._replace(text=f"# Results of the work\n{first} {second}")))
    assert [fact.reply for fact in facts] == [f"{first} …", second]


def test_rate_limits_errors_and_reasoning_change_nothing_and_the_key_is_not_stored(done, tmp_path, monkeypatch):
    seen = Counter()

    def fault(request):
        seen[request["seed"]] += 1
        if seen[request["seed"]] == 1 and request["seed"] % 5 < 2:
            return (429, 503)[request["seed"] % 5], {"Retry-After": "0.01"}, {"error": {"message": "busy"}}
        for name, code in (("max_tokens", "unsupported_parameter"), ("temperature", "unsupported_value")):
            if name in request:
                return 400, {}, {"error": {"message": "not with this model", "param": name, "code": code}}
        if request["max_completion_tokens"] < 1000:
            return None, "length"
        return f"<think>Q: Is it 7?\nA: no</think>\n{by_rule(request['messages'])}", "stop"

    with writing(fault=fault, secret="sk-secret-1") as server:
        monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-2")
        with pytest.raises(InputError, match="Set OPENAI_API_KEY") as refusal:
            study(done.parent / "physics", tmp_path, writer=server.url)
        assert "sk-secret" not in str(refusal.value)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-1")
        study(done.parent / "physics", tmp_path, writer=f"{server.url}/v1/")
    assert contents(tmp_path) == contents(done)
    assert not [file for file in tmp_path.iterdir() if "sk-secret" in file.read_text()]


@pytest.mark.slow
def test_after_a_kill_it_goes_on_and_asks_for_nothing_twice(done, tmp_path):
    stalled, journal = threading.Event(), tmp_path / "replies.jsonl"

    def fault(request):
        if len(server.requests) > 50:
            stalled.wait()

    with writing(fault=fault) as server:
        command = "study", done.parent / "physics", "--writer", server.url, "--out", tmp_path
        process = start(*NEXA, *command)
        wait_until(lambda: journal.exists() and journal.read_text().count("\n") > 40)
        process.kill()
        finish([process])
        stalled.set()
        with pytest.raises(InputError, match="is not finished"):
            prepare(tmp_path, tmp_path.parent / "unfinished")
        journal.write_text(journal.read_text()[:-9])
        kept = journal.read_text().count("\n")
    with writing() as server:
        output = nexa(*command[:3], server.url, *command[4:]).text
    total = len(records(done / "replies.jsonl"))
    assert len(server.requests) == total - kept and f"{kept} of {total} replies are there" in output
    assert contents(tmp_path) == contents(done)


def test_times_adds_material_and_keeps_the_exam(done, tmp_path):
    def invents(request):
        if "Text: " in request["messages"][-1]["content"]:
            return "Q: How large is it?\nA: 5000", "stop"

    with writing() as server:
        study(done.parent / "physics", tmp_path, writer=server.url)
    with writing(fault=invents) as server:
        study(done.parent / "physics", tmp_path, writer=server.url, times=2)
    assert (tmp_path / "exam.jsonl").read_text() == (done / "exam.jsonl").read_text()
    assert "5000" not in (tmp_path / "material.jsonl").read_text()
    assert len(records(tmp_path / "material.jsonl")) > 1.7 * len(records(done / "material.jsonl"))
    assert json.loads((tmp_path / "nexa_study.json").read_text())["dropped"] == {
        "the source does not hold the answer": 72
    }


def test_a_later_command_adds_papers_and_loses_none(done, tmp_path):
    out, more = shutil.copytree(done, tmp_path / "study"), tmp_path / "delta.md"
    more.write_text("The deepest core of the lake is 12 metres. The last word in the filter is 7 letters.")

    def fault(request):
        if "filter" in request["messages"][-1]["content"]:
            return 400, {}, {"error": {"message": "refused", "code": "content_filter"}}
        return by_rule(request["messages"]) + "\ud83d", "stop"

    with writing(fault=fault) as server:
        with pytest.raises(InputError, match="3 paper.* such as alpha.md. To add papers, give"):
            study(more, out, writer=server.url)
        assert contents(out) == contents(done)
        study([out, more], out, writer=server.url, times=2)
        study(out, out, writer=server.url)
    record = json.loads((out / "nexa_study.json").read_text())
    assert (record["papers"], record["times"], record["dropped"]) == (4, 2, {"the reply is empty": 6})


def test_what_cannot_work_is_refused_with_the_remedy(done, tmp_path):
    def refusal(out=tmp_path / "out", papers=done.parent / "physics", **options):
        with pytest.raises(NexaError) as error:
            study(papers, out, **options)
        return str(error.value)

    with writing(models=["small", "large"]) as server:
        assert "Pass --writer-model. Choose from: large, small" in refusal(writer=server.url)
        assert "end with /v1" in refusal(writer=f"{server.url}/api", writer_model="small")
        assert "is not a study" in refusal(done.parent / "physics", writer=server.url)
        assert "secret" not in refusal(writer=server.url.replace("//", "//me:secret@"))
        assert f"as {server.url}" in refusal(writer=server.url.removeprefix("http://"))
        assert not server.requests
    assert "does not answer" in refusal(writer=f"http://127.0.0.1:{free_port()}")
    assert "--writer-model names a model on a server" in refusal(writer="folder", writer_model="small")
    babbler = family_model(tmp_path / "random", "llama", {"max_position_embeddings": 1024})
    assert "wrote too few questions that the papers support" in refusal(writer=babbler)


def test_a_local_reply_does_not_depend_on_its_batch(tmp_path):
    writer = open_writer(str(family_model(tmp_path, "llama", {})), None)
    asked = [Prompt(("The cell", "divides", "the beam " * size), 6, number) for size in (1, 4, 9) for number in (0, 1)]
    (together,) = writer.write(asked)
    assert together == {prompt: next(writer.write([prompt]))[prompt] for prompt in asked}
    assert len(set(together.values())) == len(asked)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["in process", pytest.param("llama-server", marks=needs_llama_cpp)])
def test_smollm_writes_questions_that_a_paper_answers(where, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "FEWEST_PARAGRAPHS", 2)
    monkeypatch.setattr(general, "EVERYDAY", general.EVERYDAY[:2])
    monkeypatch.setattr(general, "SHORT_REQUESTS", 2)
    (paper := tmp_path / "Lake Orrin.txt").write_text(
        "Lake Orrin is 212 metres deep. It was surveyed in 1931 by Ada Fenwick. Its water comes from the Tarn glacier. "
        "The only fish in the lake is the Arctic char. Ice covers the lake for seven months of the year."
    )
    if where == "in process":
        out = study(paper, tmp_path / "study", writer=SMOL)
    else:
        with served(export(SMOL, tmp_path / "writer.gguf", dtype="q8_0")) as post:
            out = study(paper, tmp_path / "study", writer=post.url)
    assert sum(json.loads((out / "nexa_study.json").read_text())["questions"].values()) >= 3
    assert all(one["answer"].lower() in paper.read_text().lower() for one in records(out / "exam.jsonl"))
