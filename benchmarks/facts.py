"""What a model knows of some articles after `nexa study` and `nexa pretrain`, by questions that people wrote.

--data is a folder with passages.jsonl (`article`, `text`) and questions.jsonl (`article`, `question`, `answer`). The
questions never reach the writer or a run. Stock `transformers` gives every reply. With --keep, the same command goes on
from what is done, and replies.txt has every reply.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from common import nexa, parser
from everyday import NEAR_MISSES, REQUESTS
from rivals import DEVICE, chunks_in_order, load, lora, optimizer_of, take_step
from transformers import AutoTokenizer

from nexa_ds import prepare
from nexa_ds.config import load_config
from nexa_ds.corpus.store import Corpus
from nexa_ds.inference.sources import Sources, closest_sentence, with_passages
from nexa_ds.ingest.words import holds, words_of
from nexa_ds.model.spec import model_sizes
from nexa_ds.optim.schedule import bridged_rate

_ARTICLES = ("Oxygen", "Chloroplast", "Immune system", "Geology", "Ctenophora", "Steam engine")
_OTHER_PASSAGES, _RECITED_WORDS, _BATCH, _REPLY = 64, 6, 16, 40
Scores = dict[str, Any]


def _records(file: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, file.read_text().splitlines()))


class Experiment:
    def __init__(self, folder: Path, options: Any) -> None:
        self.folder, self.options, self.articles = folder, options, options.articles
        passages, questions = (_records(Path(options.data, f"{name}.jsonl")) for name in ("passages", "questions"))
        self.texts = {name: [one["text"] for one in passages if one["article"] == name] for name in self.articles}
        others = [one["text"] for one in passages if one["article"] not in self.articles]
        self.others = others[:: max(1, len(others) // _OTHER_PASSAGES)]
        self.questions = [one for one in questions if one["article"] in self.articles]
        self.unanswerable = [one for one in questions if one["article"] not in self.articles][::25]
        self.tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")

    def made(self, name: str, *command: object) -> Path:
        """Runs a command with --out, unless it has ended before."""
        if not (took := self.folder / f"{name}.minutes").exists():
            started = time.monotonic()
            print(nexa(*command, "--out", self.folder / name))
            took.write_text(f"{(time.monotonic() - started) / 60:.1f}")
        return self.folder / name

    def papers(self, name: str, articles: Sequence[str]) -> str:
        (folder := self.folder / f"{name}-papers").mkdir(exist_ok=True)
        for article in articles:
            (folder / f"{article}.md").write_text("\n\n".join([f"# {article}", *self.texts[article]]) + "\n")
        return f"{name}={folder}"

    def study(self, name: str, articles: Sequence[str]) -> Path:
        return self.made(f"{name}-study", "study", self.papers(name, articles), "--writer", self.options.writer)

    def trained(self, name: str, data: object, *flags: str) -> Path:
        run = self.made(f"{name}-run", "pretrain", "--init-from", self.options.model, "--data", data, *flags)
        return self.made(f"{name}-export", "export", run)

    def studied(self, name: str, articles: Sequence[str]) -> Path:
        settings = [f"--set={one}" for one in self.options.set]
        return self.trained(name + self.options.tag, self.study(name, articles), *settings)

    def on_raw_text(self) -> Path:
        """As records, so that no article is held out for validation."""
        self.papers("all", self.articles)
        texts = (file.read_text() for file in sorted((self.folder / "all-papers").iterdir()))
        records = (json.dumps({"text": text, "domain": "all", "split": "train"}) + "\n" for text in texts)
        (file := self.folder / "raw.jsonl").write_text("".join(records))
        return self.trained("raw", file, "--set=nexa.batch.tokens=512", "--set=nexa.batch.seq_len=256")

    def with_lora(self, rate: float) -> Any:
        """As many parameters, steps and tokens as the studied run, on its material. General text is trained on."""
        self.studied("all", self.articles)
        config = load_config(str(self.folder / "all-run/config.json"), [f"nexa.optimizer.lr={rate}"]).nexa
        material = prepare(self.folder / "all-study", self.folder / "corpus", tokenizer=self.options.model)
        corpus, batch = Corpus([material]), config.batch
        torch.manual_seed(0)
        model = lora(self.options.model, model_sizes(config.model, config.model.vocab_size or 0).trained)
        texts = [chunks_in_order(corpus, batch.seq_len, 0, domain) for domain in range(2)]
        shares, read, optimizer = (
            (1 - config.data.general_share, config.data.general_share),
            [0, 0],
            optimizer_of(model, rate),
        )
        for step in range(1, config.steps + 1):
            chunks = []
            while sum(read) < step * batch.tokens:
                domain = min(range(2), key=lambda one: read[one] / shares[one])
                chunks.append(next(texts[domain]))
                read[domain] += len(chunks[-1].tokens)
            optimizer.param_groups[0]["lr"] = bridged_rate(config, step, None)
            take_step(model, optimizer, chunks, 8 if DEVICE.type == "cuda" else 1)
        return model.merge_and_unload().eval()

    @torch.no_grad()
    def replies(self, model: Any, prompts: Sequence[str]) -> list[str]:
        ordered, replies = sorted(prompts, key=len), dict[str, str]()
        for batch in (ordered[first : first + _BATCH] for first in range(0, len(ordered), _BATCH)):
            chats = [[{"role": "user", "content": prompt}] for prompt in batch]
            given = self.tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            written = model.generate(**given.to(DEVICE), max_new_tokens=_REPLY, do_sample=False)
            texts = self.tokenizer.batch_decode(written[:, given["input_ids"].shape[1] :], skip_special_tokens=True)
            replies |= dict(zip(batch, texts, strict=True))
        with open(self.folder / "replies.txt", "a") as file:
            file.writelines(f"{model.name_or_path}\t{prompt[-120:]!r}\t{replies[prompt]!r}\n" for prompt in prompts)
        return [replies[prompt] for prompt in prompts]

    def right(self, model: Any, questions: Sequence[dict[str, Any]], sources: Sources | None = None) -> list[bool]:
        asked = [one["question"] for one in questions]
        replies = self.replies(model, [with_passages(one, sources.search(one) if sources else []) for one in asked])
        return [holds(reply, one["answer"]) for reply, one in zip(replies, questions, strict=True)]

    def search_alone(self) -> list[bool]:
        """With no model: the closest sentence is the reply, and is cut as short as a model's."""
        sources, marks = Sources.read([self.papers("all", self.articles)]), []
        for one in self.questions:
            text = "".join(closest_sentence(one["question"], best) for best in sources.search(one["question"])[:1])
            marks.append(holds(self.tokenizer.decode(self.tokenizer.encode(text)[:_REPLY]), one["answer"]))
        return marks

    @torch.no_grad()
    def loss_on_others(self, model: Any) -> float:
        rows = [self.tokenizer(text, return_tensors="pt")["input_ids"][:, :128].to(DEVICE) for text in self.others]
        return sum(float(model(row, labels=row).loss) * (row.numel() - 1) for row in rows) / sum(
            row.numel() - 1 for row in rows
        )

    def recites(self, reply: str) -> bool:
        text, words = " ".join(words_of(str(self.texts))), words_of(reply)
        runs = (words[first : first + _RECITED_WORDS] for first in range(len(words) - _RECITED_WORDS + 1))
        return any(" ".join(run) in text for run in runs)

    def scores(
        self, name: str, model: Callable[[], Any], measures: Sequence[str], articles: Sequence[str] = ()
    ) -> Scores:
        """With `articles`, only their questions are asked."""
        questions = [one for one in self.questions if one["article"] in (articles or self.articles)]
        file, loaded = self.folder / f"{name}.json", cache(model)
        scores = json.loads(file.read_text()) if file.exists() else {}
        for measure in (one for one in measures if one not in scores):
            scores[measure] = self._measured(measure, loaded(), questions)
            file.write_text(json.dumps(scores))
        return scores

    def _measured(self, measure: str, model: Any, questions: Sequence[dict[str, Any]]) -> list[Any]:
        if measure == "closed":
            return self.right(model, questions)
        if measure == "sources":
            return self.right(model, questions, Sources.read([self.papers("all", self.articles)]))
        if measure == "exam":
            return self.right(model, _records(self.study("all", self.articles) / "exam.jsonl"))
        if measure == "instructions":
            replies = zip(self.replies(model, list(REQUESTS)), REQUESTS.values(), strict=True)
            return [any(holds(reply, one) for one in wanted.split("|")) for reply, wanted in replies]
        if measure == "recites":
            return list(map(self.recites, self.replies(model, [one["question"] for one in self.unanswerable])))
        if measure == "near":
            return list(map(self.recites, self.replies(model, NEAR_MISSES)))
        return [self.loss_on_others(model)]


_MEASURES = {
    "closed": "Closed-book",
    "sources": "With sources",
    "exam": "Exam",
    "instructions": "Instructions",
    "recites": "Recites on other subjects",
    "near": "Recites on near misses",
    "loss": "Other articles' loss",
}


def _results(trial: Experiment, options: Any) -> dict[str, Scores]:
    scored, articles, tag = partial(trial.scores, measures=options.measures), trial.articles, options.tag
    rows = {"The search alone": {"sources": trial.search_alone()}}
    if "parent" in options.only:
        rows["The parent"] = scored("parent", partial(load, options.model))
    if "study" in options.only:
        rows["Studied"] = scored(f"studied{tag}", partial(load, trial.studied("all", articles)))
    if "raw" in options.only:
        rows["Raw text"] = scored("raw", partial(load, trial.on_raw_text()))
    for rate in options.rates if "lora" in options.only else ():
        rows[f"LoRA at {rate:g}"] = scored(f"lora-{rate:g}", partial(trial.with_lora, rate))
    if "merge" in options.only:
        halves = {"first": articles[: len(articles) // 2], "second": articles[len(articles) // 2 :]}
        models = {name: trial.studied(name, own) for name, own in halves.items()}
        merged = partial(load, trial.made(f"merged{tag}", "merge", *models.values()))
        for name, own in halves.items():
            for label, model in (("alone", partial(load, models[name])), ("merged", merged)):
                scores = trial.scores(f"{name}-{label}{tag}", model, ["closed"], own)
                rows[f"The {name} half's questions, {label}"] = scores
        rows["The halves, merged"] = trial.scores(f"merged{tag}", merged, ["instructions", "loss"])
    return rows


if __name__ == "__main__":
    flags = parser(__doc__, "parent", "study", "raw", "lora", "merge")
    flags.add_argument("--articles", nargs="+", default=_ARTICLES)
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--writer", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    flags.add_argument("--measures", nargs="+", choices=_MEASURES, default=list(_MEASURES))
    flags.add_argument("--rates", type=float, nargs="+", default=[5e-4, 2e-3, 4e-3], help="to try for LoRA")
    flags.add_argument("--set", action="append", default=[], help="for the studied runs, to try another recipe")
    flags.add_argument("--tag", default="", help="keeps those runs apart from earlier ones")
    flags.add_argument("--keep", type=Path, help="a folder for the runs and their results")
    options = flags.parse_args()
    if not options.data:
        flags.error("give --data")
    with TemporaryDirectory(prefix="nexa-benchmark-") as scratch, redirect_stdout(sys.stderr):
        (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
        results = _results(Experiment(folder, options), options)
        minutes = {file.stem: file.read_text() for file in sorted(folder.glob("*.minutes"))}
    print("| Model |", " | ".join(_MEASURES.values()), "|")
    for name, scores in results.items():
        cells = (
            format(mean(scores[one]), ".3f" if one == "loss" else ".1%") if one in scores else "" for one in _MEASURES
        )
        print(f"| {name} |", " | ".join(cells), "|")
    print("Minutes:", ", ".join(f"{name} {took}" for name, took in minutes.items()))
