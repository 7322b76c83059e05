"""`nexa verify`: read a run's checkpoints and own corpora, a corpus or an export, and print what is damaged."""

import os
from collections import deque
from contextlib import closing
from pathlib import Path

import numpy as np

from nexa_ds.checkpoint.store import (
    accepted_record,
    candidates,
    checkpoints_of,
    find_damage,
    has_diverged,
    lease_checkpoint,
)
from nexa_ds.checkpoint.tensors import EXPORT_SUMS
from nexa_ds.corpus.blocks import Budget
from nexa_ds.corpus.checksums import ChecksumPart, whole_file, write_checksums
from nexa_ds.corpus.manifest import CorpusManifest, check_parts, check_tokenizer_files, read_corpus_manifest
from nexa_ds.corpus.store import check_size, corpus_parts
from nexa_ds.corpus.trained import TRAINED, hash_files_of, read_numbers
from nexa_ds.errors import InputError, NexaError
from nexa_ds.hf.checksums import export_damage
from nexa_ds.storage.files import mend_publication
from nexa_ds.terminal import ProgressBar, printable
from nexa_ds.tokenizer.tokenizer import load_tokenizer


def verify_path(path: Path, add_checksums: bool) -> bool:
    """Return whether all is sound."""
    if path.is_file():
        raise InputError(f"{path} is a file, and has no checksums. Give the folder of a run, a corpus or an export.")
    mend_publication(path)
    is_model = (path / EXPORT_SUMS).exists() or any(path.glob("model*.safetensors"))
    if (
        not is_model
        and not candidates(path)
        and (parts := corpus_parts(path) or ([path] if any(path.glob("*.tokens")) else []))
    ):
        return _verify_corpus(path, parts, add_checksums)
    if add_checksums and not _own_corpora(path):
        raise InputError(f"--add-checksums is for a corpus, and {path} is none. Give the --out of `nexa prepare`.")
    if is_model:
        return _verify_export(path)
    has_sound_checkpoints = _verify_checkpoints(path)
    return _verify_own_corpora(path, add_checksums) and has_sound_checkpoints


def _own_corpora(run: Path) -> list[Path]:
    """The corpora that a run has prepared from raw files, without any that it is still writing."""
    folders = (path for path in (run / "corpus").glob("[!.]*") if path.is_dir())
    return sorted(path for path in folders if path.suffix != ".partial")


def _verify_own_corpora(run: Path, add_checksums: bool) -> bool:
    """Check RUN/corpus. A corpus elsewhere may be huge and serve many runs, so it is only named."""
    own, outside = _own_corpora(run), []
    results = [_verify_corpus(corpus, [corpus], add_checksums) for corpus in own]
    if not (record := checkpoints_of(run) and accepted_record(run)):
        return all(results)
    for path in map(Path, record.corpus.paths):
        if path.name in (corpus.name for corpus in own):
            continue
        if path.parent == Path(record.corpus.run or run.resolve(), "corpus"):
            results.append(False)
            print(printable(f"{run / 'corpus' / path.name}  DAMAGED: it is missing. Restore it from a copy."))
        else:
            outside.append(path.parent if path.name.startswith("part-") else path)
    for path in dict.fromkeys(outside):
        print(printable(f"Its corpus lies outside the run. To check that too: nexa verify {path}"))
    return all(results)


def _verify_checkpoints(run: Path) -> bool:
    states: dict[Path, str] = {}
    while not states and (directories := candidates(run)):
        for directory in reversed(directories):
            with closing(lease_checkpoint(directory)):
                problems, is_diverged = find_damage(directory), has_diverged(directory)
                if os.path.lexists(directory):  # or the run has pruned it since
                    states[directory] = (
                        "DAMAGED: " + "; ".join(problems) if problems else "DIVERGED" if is_diverged else "ok"
                    )
                    print(printable(f"{directory.name}  {states[directory]}"))
    if not states:
        raise InputError(
            f"{run} holds no checkpoint, corpus or export. Give the --out of `nexa pretrain`, `prepare` or `export`."
        )
    for directory in sorted(run.glob("checkpoints/damaged-*")):
        print(f"{directory.name}  set aside earlier")
    if (sound := list(states.values()).count("ok")) < len(states):
        print("A resume uses the newest sound one." if sound else "None is sound. Restore a copy.")
    return sound == len(states)


def _verify_export(folder: Path) -> bool:
    if not (folder / EXPORT_SUMS).exists():
        from nexa_ds.hf.stored import open_model

        try:
            open_model(folder)
        except InputError as error:
            print(printable(f"DAMAGED, or not a model that Nexa reads: {error}"))
            return False
        print(f"{folder} has every tensor that it should, but no checksums of their values. Export it again for those.")
        return True
    problems = export_damage(folder) + _damaged_hash_files(folder, [path.name for path in folder.glob(TRAINED)])
    state = f"DAMAGED: {'; '.join(problems)}. Copy it again, or export it with --overwrite." if problems else "ok"
    print(printable(f"{folder}  {state}"))
    return not problems


def _verify_corpus(corpus: Path, parts: list[Path], add_checksums: bool) -> bool:
    manifests, is_sound = [], True
    for path in parts:
        try:
            manifests.append((path, read_corpus_manifest(path)))
            check_tokenizer_files(path)
            part = ChecksumPart(path, manifests[-1][1], Budget())
            problems = _damaged_files(part) + _damaged_hash_files(path, hash_files_of(manifests[-1][1]))
            problems = problems or ([] if part.has_checksums else _inconsistencies(part, manifests[-1][1]))
        except (NexaError, OSError) as error:
            problems = [_first_clause(error)]
        if problems:
            is_sound, state = False, "DAMAGED:" + "".join(f"\n  {problem}" for problem in problems)
        elif part.has_checksums:
            state = "ok"
        elif add_checksums:
            write_checksums(path)
            state = "looks sound, and now has checksums"
        else:
            state = f"looks sound, but has no checksums. To add them: nexa verify {corpus} --add-checksums"
        print(printable(f"{path}  {state}"))
    if not is_sound:
        print("Restore those files from a copy, or prepare the corpus again from the same input.")
        return False
    try:
        check_parts(manifests if parts != [corpus] else [])
    except InputError as error:
        print(printable(f"INCOMPLETE: {error}"))
        return False
    return True


def _damaged_files(part: ChecksumPart) -> list[str]:
    problems, done, total = [], 0, sum(length * np.dtype(dtype).itemsize for _, dtype, length in part.files)
    with closing(ProgressBar()) as bar:
        for file in part.files:
            try:
                check_size(part.path, *file)
                for data in whole_file(part.array(*file)):
                    done += len(data)
                    if total > 2**30:
                        bar.update(done, total, f"{done / 1e9:,.1f} of {total / 1e9:,.1f} GB")
            except NexaError as error:
                problems.append(_first_clause(error))
    return list(dict.fromkeys(problems))


def _damaged_hash_files(folder: Path, names: list[str]) -> list[str]:
    problems = []
    for name in names:
        try:
            deque(read_numbers(folder / name), maxlen=0)
        except NexaError as error:
            problems.append(_first_clause(error))
    return problems


def _inconsistencies(part: ChecksumPart, manifest: CorpusManifest) -> list[str]:
    """What the manifest can tell of a corpus without checksums."""
    if load_tokenizer(part.path).fingerprint != manifest.tokenizer_fingerprint:
        return [f"{part.path}/tokenizer.json is not the one that the corpus was made with"]
    return [
        f"{part.path / ends[0]} does not end where the tokens do"
        for tokens, ends in zip(part.files[::3], part.files[2::3], strict=True)
        if part.array(*ends)[ends[2] - 1] != tokens[2]
    ]


def _first_clause(error: Exception) -> str:
    return str(error).partition(", so the corpus")[0]
