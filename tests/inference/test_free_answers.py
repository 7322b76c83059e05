"""Questions without choices, and --sources."""

import csv
import json
from datetime import date

import openpyxl
import pytest
from browser import BROWSER, chromium
from families import family_model
from helpers import nexa, printed_by, write_jsonl
from studies import write_papers
from transformers import AutoModelForCausalLM, AutoTokenizer

from nexa_ds import InputError, evaluate, prepare
from nexa_ds.dashboard.replies_page import replies_page
from nexa_ds.inference.free_answers import Column, Reply, can_be_told_apart
from nexa_ds.inference.sources import Sources, with_passages
from nexa_ds.ingest.excerpts import Passage, sentences_of
from nexa_ds.ingest.free_questions import FreeQuestion
from nexa_ds.ingest.questions import read_benchmarks
from nexa_ds.ingest.words import holds, words_of
from nexa_ds.storage.pages import write_page


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    settings = {"max_position_embeddings": 1024, "sliding_window": 96}
    return family_model(tmp_path_factory.mktemp("free") / "model", "mistral", settings)


@pytest.fixture(scope="module")
def papers(tmp_path_factory):
    return write_papers(tmp_path_factory.mktemp("free") / "papers")


@pytest.mark.parametrize(
    ("reply", "answer", "is_right"),
    [
        ("It was KAWANN short, I think.", "Kawann Short", True),
        ("in an Arctic lake", "the Arctic Lake.", True),
        ("Tesla's lab", "Tesla", True),
        ("about 1,000 years", "1000 years", True),
        ("from 1990–1995", "1990-1995", True),
        ("It fell to −5 °C", "-5°C", True),
        ("CO₂ rises", "CO2", True),
        ("vitamin A", "A", True),
        ("It is 8.", "8.0", True),
        ("p = .050", "0.05", True),
        ("at –40 °C", "-40", True),
        ("首都是北京。", "北京", True),
        ("vitamin C", "Vitamin A", False),
        ("10²", "102", False),
        ("100 or .1", "1", False),
        ("p > 0.05", "p < 0.05", False),
        ("काल", "किला", False),
        ("short Kawann", "Kawann Short", False),
        ("fourteen", "four", False),
        ("2.5 or -5 or 50", "5", False),
        ("anything", "the", False),
        ("", "?", False),
    ],
)
def test_a_reply_is_right_if_it_holds_the_answers_words_in_a_row(reply, answer, is_right):
    assert holds(reply, answer) == is_right


def test_answers_are_read_in_every_usual_form(tmp_path):
    forms = [{"answer": ["308", "many"]}, {"answers": {"text": ["308", "many", "308"]}}, {"Answer": '["308", "many"]'}]
    forms += [{"answers": [{"text": "308"}, {"text": "many"}]}, {"answer": 308}, {"answer": ""}]
    forms += [{"answer": "['308' 'many']"}, {"answer": "{'text': ['308', 'many'], 'answer_start': [5, 9]}"}]
    notices, file = [], write_jsonl(tmp_path / "a.jsonl", [{"question": "How many?", **one} for one in forms])
    read = read_benchmarks([str(file)], notices.append).free["a"]
    assert [one.answers for one in read] == [("308", "many")] * 4 + [("308",)] + [("308", "many")] * 2
    assert "line 6" in notices[0]
    with open(tmp_path / "b.csv", "w", encoding="utf-8-sig", newline="") as table:
        csv.writer(table, delimiter=";").writerows([["Question", "Answer"], ["How many?", "1,000"], ["Who?", "Ada"]])
    assert [one.answers for one in read_benchmarks([table.name], print).free["b"]] == [("1,000",), ("Ada",)]


def test_a_cell_gives_the_answer_that_it_shows_or_a_message(tmp_path):
    book, notices = openpyxl.Workbook(), []
    for row in (["question", "answer"], ["Share?", 0.07], ["When?", date(1969, 7, 20)], ["Who?", "Ada; Ben"]):
        book.active.append(row)
    book.active["B2"].number_format = "0.0%"
    book.save(tmp_path / "a.xlsx")
    from_pandas = write_jsonl(tmp_path / "b.jsonl", [{"question": "Q?", "answer": one} for one in (float("nan"), "x")])
    read = read_benchmarks([str(tmp_path / "a.xlsx"), str(from_pandas)], notices.append).free
    assert [one.answers for one in read["a"] + read["b"]] == [("7%",), ("1969-07-20",), ("Ada; Ben",), ("x",)]
    assert "first on line 4" in notices[0] and "no answer" in notices[1]
    (tmp_path / "c.csv").write_text("question,answers,answers\nWho?,Ada,Ben\n")
    with pytest.raises(InputError, match="two columns are called answers"):
        read_benchmarks([str(tmp_path / "c.csv")], print)


def test_choices_that_are_not_found_are_never_scored_as_free_answers(tmp_path):
    lost = [{"question": "Which?", "alternatives": ["x", "y"], "answer": answer} for answer in "AB"]
    with pytest.raises(InputError, match="--choices-field"):
        read_benchmarks([str(write_jsonl(tmp_path / "a.jsonl", lost))], print)
    mixed = [{"question": "Which?", "choices": ["x", "y"], "answer": "x"}, {"question": "Who?", "answer": "Ada"}]
    with pytest.raises(InputError, match="a.jsonl:2: there are fewer than two choices"):
        read_benchmarks([str(write_jsonl(tmp_path / "a.jsonl", mixed))], print)


def test_papers_of_one_name_stay_apart_without_their_markup_and_nexas_pages(tmp_path):
    front = "---\nemail: me@example.org\ntitle: 'Ice: a survey'\nabstract: Ice is old.\n---\n\n"
    for folder, text in (("a", f"{front}Ice is cold [@Ada2009; @Ben]. ![A plot](x.png)\n"), ("b", "Ice melts.")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "paper.md").write_text(text)
    reply = Reply(FreeQuestion(1, "Is ice cold?", ("yes",)), "Ice is cold.", [])
    write_page(tmp_path / "replies.html", replies_page([Column("quiz", "model", False, [reply])]))
    sources = Sources.read([str(tmp_path)])
    assert [(one.paper, one.title, one.text) for one in sources.search("Is ice cold?")] == [
        ("a/paper.md", "Ice: a survey", "# Ice: a survey\nIce is old.\nIce is cold. A plot"),
        ("b/paper.md", "paper", "Ice melts."),
    ]
    assert not sources.search("What is the capital of France?")


def test_the_score_is_that_of_stock_greedy_replies(model, papers, tmp_path):
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    questions, unused = [], list(range(len(tokenizer), stock.config.vocab_size))
    for size in range(1, 9):
        turns = [{"role": "user", "content": f"Is it known what the cell does with {'the wave ' * size}?"}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        ids = stock.generate(**prompt, max_new_tokens=40, suppress_tokens=unused)[0, prompt.input_ids.shape[1] :]
        reply = " ".join(words_of(tokenizer.decode(ids[ids != tokenizer.eos_token_id])))
        questions.append({"question": turns[0]["content"], "answer": ["never", reply if size > 2 else "nor this"]})
    score = evaluate(model, benchmarks=write_jsonl(tmp_path / "quiz.jsonl", questions), sources=papers)["benchmarks"]
    assert score["quiz"]["accuracy"] == 0.75 and score["quiz"]["examples"] == 8
    assert score["quiz"]["stderr"] == pytest.approx((0.75 * 0.25 / 7) ** 0.5)
    assert score["quiz"]["accuracy_with_sources"] < 0.75


def test_a_difference_counts_by_the_questions_on_which_two_models_differ():
    def column(marks):
        return Column("", "", False, [Reply(FreeQuestion(0, "", ("y",)), mark, []) for mark in marks])

    assert can_be_told_apart(column("y" * 96), column("n" * 6 + "y" * 90))  # p = 0.031
    assert not can_be_told_apart(column("y" * 5), column("n" * 5))  # p = 0.062
    assert not can_be_told_apart(column("yn"), column("yn"))


def test_the_passage_with_a_questions_words_is_found_in_files_and_in_a_corpus(papers, tmp_path):
    sentence = sentences_of((papers / "beta.md").read_text())[5]
    question = f'What (NEAR "of" *) {sentence.split(" is ")[1]}?'
    found = Sources.read([str(papers)]).search(question)[0]
    assert sentence in found.text and (found.paper, found.title) == ("beta.md", "On beta")
    corpus = prepare(papers, tmp_path / "corpus", vocab_size=300, validation_fraction=0)
    assert Sources.read([str(corpus)]).search(question)[0].text == found.text
    assert Sources.read([str(papers)]).search("?! zebra") == Sources.read([str(papers)]).search("…") == []


def test_the_best_passage_and_its_closest_sentence_stand_next_to_the_question():
    best = Passage("", "ice.md", "Lakes", "", "# Melting\nIce floats. Ice melts at 0 °C. Ice is old.")
    other = Passage("", "sea.md", "", "", "The sea melts ice.")
    shown = f"From sea.md:\n{other.text}\n\nFrom ice.md:\n{best.text}\n\n"
    question = "When does ice melt?"
    assert with_passages(question, [best, other]) == f"{shown}The closest sentence: Ice melts at 0 °C.\n\n{question}"
    assert with_passages("Lakes?", [best, other]) == f"{shown}Lakes?" and with_passages("Lakes?", []) == "Lakes?"


def test_sentences_do_not_end_at_abbreviations_or_wrapped_lines():
    text = "As Li et al. (2020) show in Fig. 2, E. coli\ngrows by 2.5 mm. It stops.\n| a. B | 1 |\nThe end"
    assert sentences_of(text) == [
        "As Li et al. (2020) show in Fig. 2, E. coli grows by 2.5 mm.",
        "It stops.",
        "| a. B | 1 |",
        "The end",
    ]


def test_chat_names_its_sources_and_shows_them_to_the_model(model, papers):
    sentence = sentences_of((papers / "gamma.md").read_text())[2]
    question = "What is " + sentence.split(" is ")[1] + "\n"
    plain, helped = (
        nexa("chat", model, "--max-new-tokens", 12, *flags, input=question).stdout
        for flags in ((), ("--sources", papers))
    )
    assert helped.splitlines()[-1].startswith("Sources: gamma.md") and not helped.startswith(plain)
    assert helped.splitlines()[-2] == f"Closest sentence: {sentence}"


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_replies_stay_text_on_the_page(model, papers, tmp_path, capsys):
    markup = "<img src=x onerror=\"document.title='run'\"></table><b>"
    reply = Reply(FreeQuestion(1, markup, (markup,), markup, markup), markup, [Passage("", markup, "", "", markup)])
    (tmp_path / "made.html").write_text(replies_page([Column(markup, markup, True, [reply])]))
    quiz = write_jsonl(tmp_path / "quiz.jsonl", [{"question": "What is 107?", "answer": "a beam"}])
    flags = "--benchmark", quiz, "--sources", papers, "--html", tmp_path / "real.html", "--json"
    assert json.loads(printed_by(capsys, "eval", model, *flags))["benchmarks"]["quiz"]["examples"] == 1
    with chromium() as browser:
        page = browser.new_page()
        page.goto((tmp_path / "made.html").as_uri())
        assert page.title() == "Replies" and not page.locator("img").count()
        assert page.locator("td.right p").inner_text() == markup
        page.goto((tmp_path / "real.html").as_uri())
        assert page.locator("tbody td").count() == 3 and "Found in alpha.md" in page.inner_text("body")
