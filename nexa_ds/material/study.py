"""Write a study: ask the writer, keep what the papers support, and hold some questions out."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from nexa_ds.config.nexa_section import UNLABELLED
from nexa_ds.errors import InputError, NexaError
from nexa_ds.ingest.documents import Reading
from nexa_ds.ingest.excerpts import Passage, read_passages
from nexa_ds.ingest.inputs import studies
from nexa_ds.material import pieces, prompts
from nexa_ds.material.facts import Fact, facts_of
from nexa_ds.material.general import FEWEST_PARAGRAPHS, chat_prompts, paragraph_prompt
from nexa_ds.material.journal import replies_to
from nexa_ds.material.writers import Prompt, Written, open_writer
from nexa_ds.storage.files import write_json, write_text
from nexa_ds.storage.locks import exclusive
from nexa_ds.terminal import say

_Source = TypeVar("_Source")
_Kept = TypeVar("_Kept")


def write_study(
    inputs: Sequence[str], out: Path, writer_name: str, model: str | None, times: int, reading: Reading
) -> dict[str, Any]:
    """Returns the study's record. An earlier study in `out` is written anew, with the replies that it has."""
    _check_is_free(out)
    writer = open_writer(writer_name, model)
    passages = [_with_own_domain(passage) for passage in read_passages(inputs, reading, say)]
    facts = [fact for passage in passages for fact in facts_of(passage)]
    if not facts:
        raise InputError(f"No sentence of four words or more is in {', '.join(inputs)}. Check it with `nexa prepare`.")
    times = _checked_against_earlier(out, passages, times)
    record = {"format_version": studies.FORMAT_VERSION, "finished": False, "writer": writer.name, "times": times}
    record |= {"papers": len({one.paper for one in passages}), "passages": len(passages), "facts": len(facts)}
    say("Studying {papers:,} paper(s): {facts:,} sentences and clauses, in {passages:,} passages.".format(**record))

    each = prompts.QUESTIONS_A_FACT
    first, later = _question_prompts(facts, range(each)), _question_prompts(facts, range(each, each * times))
    rewrites = [(passage, prompts.rewrite_prompt(passage, turn)) for turn in range(times) for passage in passages]
    general = list(map(paragraph_prompt, range(max(FEWEST_PARAGRAPHS, len(passages) * times))))
    chats = list(chat_prompts().items())
    with exclusive(out):
        if not studies.is_study(out):
            write_json(out / studies.RECORD, record)
        asked = [prompt for _, prompt in (*first, *later, *rewrites, *chats)] + general
        replies, dropped = replies_to(asked, writer, out / studies.REPLIES), Counter[str]()
        early, late = (list(_kept(prompts.checked_question, own, replies, dropped)) for own in (first, later))
        unanswered = list(_kept(prompts.question_alone, [*first, *later], replies, Counter()))
        questions = pieces.hold_out(early, late, unanswered)
        rewritten = list(_kept(lambda one, text: (one, prompts.checked_rewrite(one, text)), rewrites, replies, dropped))
        paragraphs = [replies[prompt].text for prompt in general if replies[prompt].text]
        if not (questions.checks and paragraphs):
            reasons = "; ".join(f"{reason}: {count:,}" for reason, count in dropped.most_common(3))
            raise NexaError(
                f"{writer.name} wrote too few questions that the papers support ({reasons}). Use a larger writer that "
                "is tuned to follow instructions, or give it more text. To ask this one again, delete "
                f"{out / studies.REPLIES}."
            )
        files = {
            studies.PAPERS: [passage._asdict() | {"split": "train"} for passage in passages],
            studies.MATERIAL: pieces.material(facts, questions.trained, rewritten, times),
            studies.GENERAL: pieces.general_text(
                paragraphs, {one: replies[own].text for one, own in chats if replies[own].text}
            ),
            studies.EXAM: list(map(_held_out, questions.exam)),
            studies.CHECKS: list(map(_held_out, questions.checks)),
        }
        write_json(out / studies.RECORD, record)  # so that no mixture of old and new files counts as finished
        for name, records in files.items():
            write_text(out / name, "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in records))
        record |= {"finished": True, "questions": {name: len(own) for name, own in questions._asdict().items()}}
        record |= {"rewrites": len(rewritten), "dropped": dict(dropped.most_common())}
        write_json(out / studies.RECORD, record)
    return record


def _check_is_free(out: Path) -> None:
    is_empty = not out.exists() or (out.is_dir() and all(path.name.startswith(".") for path in out.iterdir()))
    if not (is_empty or studies.is_study(out)):
        raise InputError(f"{out} exists, and is not a study. Choose another --out.")


def _checked_against_earlier(out: Path, passages: Sequence[Passage], times: int) -> int:
    """A finished study never loses a paper or material to a later command. Returns the `times` to use."""
    try:
        earlier = {paper for (paper,) in studies.read_study_file(out, studies.PAPERS, ["paper"])}
    except (InputError, OSError):
        return times
    if lost := sorted(earlier - {passage.paper for passage in passages}):
        raise InputError(
            f"The study {out} has {len(lost):,} paper(s) that the input lacks, such as {lost[0]}. To add papers, give "
            f"{out} as one more input. For a study without those, choose another --out."
        )
    if (before := json.loads((out / studies.RECORD).read_bytes())["times"]) > times:
        say(f"{out} keeps its --times {before}. For less material, choose another --out.")
    return max(times, before)


def _with_own_domain(passage: Passage) -> Passage:
    """In a study, `unlabelled` is the general text."""
    return passage._replace(domain="papers") if passage.domain == UNLABELLED else passage


def _question_prompts(facts: Sequence[Fact], numbers: range) -> list[tuple[Fact, Prompt]]:
    return [(fact, prompts.question_prompt(fact, number)) for number in numbers for fact in facts]


def _kept(
    check: Callable[[_Source, Written], _Kept],
    asked: Iterable[tuple[_Source, Prompt]],
    replies: Mapping[Prompt, Written],
    dropped: Counter[str],
) -> Iterator[_Kept]:
    for source, prompt in asked:
        try:
            yield check(source, replies[prompt])
        except prompts.Dropped as reason:
            dropped[str(reason)] += 1


def _held_out(asked: prompts.Asked) -> dict[str, str]:
    fact, question, answer = asked
    return {"question": question, "answer": answer, "quotation": fact.reply, "paper": fact.passage.paper}
