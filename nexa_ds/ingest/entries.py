"""All that the input files yield, in order: documents, broken records, notices, and files that are left out."""

import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from nexa_ds.errors import InputError
from nexa_ds.ingest.documents import Reading, read_file
from nexa_ds.ingest.doubts import describe_doubts
from nexa_ds.ingest.inputs.folders import benchmark_notices
from nexa_ds.ingest.inputs.listing import list_inputs
from nexa_ds.ingest.readers.archives import MAX_NESTING, Allowance, archive_stem, unpack, verify_checksum
from nexa_ds.ingest.remote.mirror import with_urls
from nexa_ds.ingest.source import PAPERS, Reader, Source, domain_label
from nexa_ds.ingest.streams import Broken, Unclear, Unusable
from nexa_ds.ingest.workers import BYTES_A_FILE, SECONDS_A_FILE, GuardedWorkers
from nexa_ds.storage.scratch import remove_abandoned_scratch, scratch_folder
from nexa_ds.tokenizer.chat import ChatTemplate
from nexa_ds.tokenizer.encoding import Document

_SMALL_BYTES = 2**24  # a larger archive or XML file holds many papers, and is read as a stream
_SKIP = " To go on past such faults, pass --skip-broken to `nexa prepare`."


class Entry(NamedTuple):
    """One thing that a file yields. `text` is the reason, the message or the name that goes with its `kind`.

    A record is a `document` or `broken`. A file is `left out` by its name, `unusable` by its content, `damaged`, or
    `part` of a LaTeX document. The rest are a `field` that is not used, a `doubt` about the next document, a `notice`,
    and a `refusal` that ends the job.
    """

    file: str
    kind: str
    text: str = ""
    domain: str = ""
    line: int = 0
    document: Document | None = None
    position: int = 0  # bytes read of the input file


@dataclass(frozen=True)
class EntryReader:
    reading: Reading
    readers: Mapping[str, Reader]
    template: ChatTemplate | None = None
    verifies: bool = True  # compressed files first; not needed where only each file's start is sampled

    def each(self, sources: Sequence[Source], workers: int) -> Generator[Iterator[Entry], None, None]:
        """Yield each source's entries, and raise a refusal in its turn. Papers are parsed ahead, on `workers` cores."""
        remove_abandoned_scratch()
        with closing(GuardedWorkers(self._parsed, workers)) as pool:
            for entries in self._each(sources, pool, None, 0):
                yield map(_for_the_user, entries)

    def _each(
        self, sources: Sequence[Source], pool: GuardedWorkers | None, allowance: Allowance | None, depth: int
    ) -> Iterator[Iterator[Entry]]:
        if pool is None:
            yield from (self._entries(source, None, allowance, depth) for source in sources)
            return
        tasks = [(source, depth) if self._is_parsed_ahead(source) else None for source in sources]
        for source, task, parsed in zip(sources, tasks, pool.results(tasks), strict=True):
            if task is None:
                yield self._entries(source, pool, allowance, depth)
            elif parsed is None:
                limits = f"{SECONDS_A_FILE} s or {BYTES_A_FILE // 2**30} GiB"
                fault = InputError(f"{source.path} crashed its parser, or takes over {limits} to read. Leave it out.")
                yield iter([*_notices(source.notices), self._failure(source, fault, False)])
            else:
                yield iter(parsed)

    def _is_parsed_ahead(self, source: Source) -> bool:
        if source.format == "xml" or (source.format == "archive" and not self.readers):
            return source.path.stat().st_size < (_SMALL_BYTES // 8 if source.format == "xml" else _SMALL_BYTES)
        return source.format in PAPERS

    def _parsed(self, task: tuple[Source, int]) -> list[Entry]:
        return list(self._entries(task[0], None, None, task[1]))

    def _entries(
        self, source: Source, pool: GuardedWorkers | None, allowance: Allowance | None, depth: int
    ) -> Iterator[Entry]:
        name, notices, has_documents, is_empty = str(source.path), list[str](), False, True
        reading = replace(self.reading, skip_broken=False) if source.is_optional else self.reading
        yield from _notices(source.notices)
        try:
            if source.format == "archive":
                yield from self._members(source, pool, allowance or Allowance(source.path, source.path), depth)
                return
            if self.verifies:  # also without --skip-broken, since a job that stops is resumed with that flag
                verify_checksum(source.path)
            if source.is_optional:  # a first look, since what is not data must not count as broken
                next(read_file(source, reading, notices.append, None), None)
                notices.clear()
                has_documents = True
            for one in read_file(source, self.reading, notices.append, self.template):
                while notices:
                    yield Entry(name, "notice", notices.pop(0))
                yield from (Entry(name, "field", field) for field in one.unused)
                if one.doubts and isinstance(one.outcome, Document):
                    yield Entry(name, "doubt", describe_doubts(one.doubts, one.outcome.text), line=one.line)
                is_empty = False
                if isinstance(one.outcome, Broken):
                    yield Entry(name, "broken", one.outcome.reason, source.domain, one.line, None, one.position)
                else:
                    yield Entry(name, "document", "", one.outcome.domain, one.line, one.outcome, one.position)
        except InputError as error:
            while notices:  # which may explain the failure
                yield Entry(name, "notice", notices.pop(0))
            is_aside = source.is_optional and (source.format != "workbook" or isinstance(error, Unclear))
            yield self._failure(source, error, is_aside and not has_documents)
        else:
            if is_empty:
                yield Entry(name, "left out", "it holds no record")
        yield from (Entry(name, "notice", notice) for notice in notices)
        yield from (Entry(str(part), "part", name) for part in source.parts)

    def _failure(self, source: Source, error: InputError, is_aside: bool) -> Entry:
        name, message = str(source.path), str(error)
        if isinstance(error, Unusable):
            return Entry(name, "unusable", message)
        if is_aside:
            cause = re.sub(r"^:\d+", "", message.removeprefix(name)).strip(":. ")
            return Entry(name, "unusable", f"it does not read as data ({cause[:300]})")
        if isinstance(error, Unclear):
            return Entry(name, "refusal", message)
        if not self.reading.skip_broken:
            return Entry(name, "refusal", message + _SKIP)
        return Entry(name, "damaged", message.rstrip("."), source.domain)

    def _members(
        self, archive: Source, pool: GuardedWorkers | None, allowance: Allowance, depth: int
    ) -> Iterator[Entry]:
        """Read an archive as the folder that it holds."""
        if depth == MAX_NESTING:
            raise InputError(f"{archive.path} is an archive over {MAX_NESTING} levels deep. Unpack the outer ones.")
        with scratch_folder() as scratch:
            (top := Path(scratch, archive_stem(archive.path) or "archive").resolve()).mkdir()
            left_out = [(f"{top}/{name}", reason) for name, reason in unpack(archive.path, top, allowance)]
            inside = [path for path in top.iterdir() if not path.name.startswith((".", "__MACOSX"))]
            rule = archive.inner_domains
            listed = partial(
                list_inputs, readers=self.readers, may_be_empty=True, is_beside_data=archive.is_beside_data
            )
            listing = listed([str(top)], domain_from="file" if rule == "file" else None)
            is_one_paper = [source.format for source in listing.sources].count("latex") == len(listing.sources) == 1
            if rule == "folder":
                root = inside[0] if len(inside) == 1 and inside[0].is_dir() else top
                by_folder = listed([str(root)], domain_from=rule)
                listing.sources, listing.tests = by_folder.sources, by_folder.tests
            has_own_domains = bool(rule) and not is_one_paper
            unsaid = (
                domain_label(top.name) if rule == "subfolder" else None
            )  # the archive's name, with its shard's number
            sources = [
                replace(
                    source,
                    domain=source.domain if has_own_domains and source.domain != unsaid else archive.domain,
                    is_labelled=archive.is_labelled,
                    split="test" if archive.split == "test" else source.split or archive.split,
                )
                for source in (*listing.tests, *listing.sources)
            ]
            omitted = [Entry(str(path), "left out", reason) for path, reason in (*left_out, *listing.left_out)]
            if not sources:
                omitted += _notices(benchmark_notices(listing.left_out))
                omitted.append(Entry(str(top), "unusable", "it holds no file that Nexa reads"))
            for entries in chain([omitted], self._each(sources, pool, allowance, depth + 1)):
                for entry in entries:
                    file, text = (one.replace(str(top), str(archive.path)) for one in (entry.file, entry.text))
                    yield entry._replace(file=file, text=text, position=0)


def _notices(about: Sequence[tuple[Path, str]]) -> list[Entry]:
    return [Entry(str(path), "notice", text) for path, text in about]


def _for_the_user(entry: Entry) -> Entry:
    if entry.kind == "refusal":
        raise InputError(entry.text)
    file = with_urls(entry.file)
    return entry if file == entry.file else entry._replace(file=file, text=with_urls(entry.text))
