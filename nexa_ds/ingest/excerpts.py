"""Papers as short passages of whole sentences, to study or to search."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from nexa_ds.corpus.store import SPLITS, Corpus, corpus_parts
from nexa_ds.errors import InputError
from nexa_ds.ingest.documents import Reading
from nexa_ds.ingest.entries import EntryReader
from nexa_ds.ingest.inputs.listing import list_inputs, split_domain_name
from nexa_ds.ingest.inputs.studies import PAPERS, is_study, read_study_file
from nexa_ds.ingest.remote.mirror import mirrored
from nexa_ds.ingest.source import format_of, is_prose, uncompressed_name
from nexa_ds.keys import key64
from nexa_ds.tokenizer.encoding import UNTRAINED

_PASSAGE_WORDS, _TITLE_WORDS = 130, 30
_LONGEST_WORD = 200  # characters. A script without spaces, or a sequence, is cut there
_ABBREVIATION = re.compile(
    r"(?:^|[\s(.])(?:[A-Z]|[Ff]igs?|[Ee]qs?|[Rr]efs?|[Ss]ec|Tab|No|Dr|Prof|Mrs?|St|al|vs?|cf|ca|approx|e\.g|i\.e)\.$"
)


class Passage(NamedTuple):
    """`paper` names the file or record that the text is from. `id` follows from those two."""

    id: str
    paper: str
    title: str
    domain: str
    text: str


class _Paper(NamedTuple):
    name: str
    domain: str
    text: str
    usual_title: str = ""  # if the text begins with none


def read_passages(inputs: Sequence[str], reading: Reading, notify: Callable[[str], None]) -> list[Passage]:
    """From files, folders and URLs, prepared corpora, and the papers of studies. A repeated passage comes once."""
    passages, raw = list[Passage](), []
    for given in inputs:
        label, place = split_domain_name(given)
        if is_study(folder := Path(place).expanduser()):
            own = [Passage(*values) for values in read_study_file(folder, PAPERS, Passage._fields)]
        elif corpus_parts(folder):
            own = [passage for paper in _in_corpus(folder) for passage in _passages_of(paper)]
        else:
            raw.append(given)
            continue
        passages += [passage._replace(domain=label or passage.domain) for passage in own]
    passages += [passage for paper in _in_files(raw, reading, notify) for passage in _passages_of(paper)]
    if not passages:
        raise InputError(f"No paper's text was found in {', '.join(inputs)}. Conversations do not count as papers.")
    return list({passage.text: passage for passage in reversed(passages)}.values())[::-1]


def _in_corpus(folder: Path) -> Iterator[_Paper]:
    """A corpus keeps no names, so a paper goes by its first words."""
    corpus = Corpus([folder])
    for split in SPLITS:
        for domain, shards in zip(corpus.domains, corpus.shards[split], strict=True):
            for tokens, marks in (document for shard in shards for document in shard.documents()):
                is_conversation = (marks[1:] >= UNTRAINED).any()
                if not is_conversation and (text := corpus.tokenizer.decode(tokens).strip()):
                    yield _Paper(text.partition("\n")[0].lstrip("# ")[:80], domain, text)


def _in_files(inputs: Sequence[str], reading: Reading, notify: Callable[[str], None]) -> Iterator[_Paper]:
    with mirrored(inputs) as files:
        listing = list_inputs(files)
        counts = Counter(source.path.name for source in listing.sources)
        left_out, conversations = [(str(path), reason) for path, reason in listing.left_out], 0
        with closing(EntryReader(reading, {}).each(listing.sources, len(os.sched_getaffinity(0)))) as each:
            for entry in (entry for entries in each for entry in entries):
                path, document = Path(entry.file), entry.document
                name = f"{path.parent.name}/{path.name}" if counts[path.name] > 1 else path.name
                if entry.kind in ("left out", "unusable", "damaged", "broken"):
                    left_out.append((entry.file, entry.text))
                elif entry.kind == "notice":
                    notify(entry.text)
                elif document and document.messages:
                    conversations += 1
                elif document and is_prose(format_of(path, {})[0]) and entry.line <= 1:
                    title = uncompressed_name(Path(path.name)).stem.replace("_", " ")
                    yield _Paper(
                        name,
                        document.domain,
                        _without_markup(document.text),
                        "" if re.search(r"\d{3}", title) else title,
                    )
                elif document:
                    yield _Paper(f"{name}:{entry.line}", document.domain, document.text)
    if left_out:
        notify(f"Left out {len(left_out):,} file(s) or record(s), such as {': '.join(left_out[0])}.")
    if conversations:
        notify(f"Left out {conversations:,} conversation(s) or question(s), which are not papers.")


def _without_markup(text: str) -> str:
    """Markdown's citation keys and images' paths are no facts. Of its front matter, the title and the abstract are."""
    text = re.sub(r"!\[([^\]]*)\]\([^)]*\)", r"\1", re.sub(r" ?\[@[^\]]+\]", "", text))
    if front := re.match(r"(?s)\s*---\n(.*?)\n(?:---|\.\.\.) *\n", text):
        with suppress(yaml.YAMLError, TypeError, KeyError):
            fields = yaml.load(front[1], yaml.BaseLoader)
            return (
                f"# {' '.join(str(fields['title']).split())}\n\n{fields.get('abstract', '')}\n\n{text[front.end() :]}"
            )
    return text


def _passages_of(paper: _Paper) -> Iterator[Passage]:
    """A passage ends with its paragraph, unless it is still very short, as a heading is."""
    title = _title_of(paper)
    texts, words = [""], 0
    for paragraph in re.split(r"\n\s*\n", paper.text):
        sentences = sentences_of(paragraph)
        size = sum(len(sentence.split()) for sentence in sentences)
        share = size / max(1, -(-size // _PASSAGE_WORDS))  # so that the parts of a long paragraph are about equal
        for index, sentence in enumerate(sentences):
            length = len(sentence.split())
            if words > _TITLE_WORDS and (not index or words + length / 2 > share):
                texts, words = [*texts, ""], 0
            is_new_line = not index or sentence.startswith(("|", "#")) or sentences[index - 1].startswith(("|", "#"))
            texts[-1] += ("\n" if is_new_line else " ") + sentence
            words += length
    for text in filter(None, map(str.strip, texts)):
        yield Passage(f"{key64(paper.name, text):016x}", paper.name, title, paper.domain, text)


def _title_of(paper: _Paper) -> str:
    """A heading, or a line by itself, at the top."""
    first, _, rest = paper.text.strip().partition("\n")
    is_title = first.startswith("#") or (rest.startswith("\n") and not first.endswith("."))
    if not is_title or len(first) >= 10 * _TITLE_WORDS:
        return paper.usual_title
    return " ".join(first.lstrip("#").split()[:_TITLE_WORDS])


def sentences_of(text: str) -> list[str]:
    """A heading and a table's row count as sentences. Other line ends do not, since text may be wrapped."""
    sentences: list[str] = []
    for block in re.split(r"(?m)^([#|].*)$", text):
        own: list[str] = []
        words = re.findall(rf"\S{{1,{_LONGEST_WORD}}}", block)
        for word, following in zip(words, [*words[1:], ""], strict=False):
            own.append(word)
            has_stop = re.search(r"[.!?][\"”’)\]]*$", word) and not _ABBREVIATION.search(word)
            is_end = has_stop and not following[:1].islower() and not block.startswith(("#", "|"))
            if is_end or not following or len(own) == _PASSAGE_WORDS:
                sentences.append(" ".join(own))
                own = []
    return sentences
