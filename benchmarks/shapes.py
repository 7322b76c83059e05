"""Stored data in shapes that would take too long to make for real: very wide corpora, and many ranks' checkpoints."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nexa_ds.checkpoint.manifest import MANIFEST, FileSum, read_manifest, write_record
from nexa_ds.checkpoint.restore import state_readers
from nexa_ds.checkpoint.store import candidates
from nexa_ds.checkpoint.tensors import write_tensors
from nexa_ds.corpus.checksums import write_checksums
from nexa_ds.corpus.manifest import ShardEntry
from nexa_ds.corpus.store import Shard
from nexa_ds.tokenizer.encoding import SENTENCE


def wide_corpus(out: Path, like: Path, parts: int, domains: int, tokens: int, held_out: int = 100) -> Path:
    """Random text with the tokenizer of the corpus `like`: `tokens` to train on in each domain of each part."""
    rng, base = np.random.default_rng(0), json.loads((like / "manifest.json").read_bytes())

    def shard(folder: Path, stem: str, size: int) -> dict[str, Any]:
        ends = np.append(np.arange(50, size, 200), size).astype("<i8")
        rng.integers(1, base["vocab_size"], size, np.dtype(base["dtype"])).tofile(folder / f"{stem}.tokens")
        ((rng.integers(0, 20, size, np.uint8) == 0) * np.uint8(SENTENCE)).tofile(folder / f"{stem}.marks")
        ends.tofile(folder / f"{stem}.ends")
        entry = {"shard": stem, "documents": len(ends), "tokens": size}
        return entry | {"identity": Shard(folder, ShardEntry.model_validate(entry), base["dtype"]).identity}

    for part in range(parts):
        (folder := out / f"part-{part:05d}").mkdir(parents=True)
        for file in like.glob("tokenizer*"):
            shutil.copy(file, folder)
        sizes = {"train": tokens, "validation": held_out}
        entries = {
            f"domain {index}": {split: shard(folder, f"{index:04d}-{split}", size) for split, size in sizes.items()}
            for index in range(domains)
        }
        own = {
            "sketches": False,
            "part": part,
            "parts": parts,
            "domains": entries,
            "tokens": domains * (tokens + held_out),
        }
        own["fingerprint"] = hashlib.sha256(json.dumps(entries).encode()).hexdigest()
        (folder / "manifest.json").write_text(json.dumps(base | own))
        write_checksums(folder)
    return out


def as_by_many_ranks(run: Path, out: Path, ranks: int) -> Path:
    """Write a run's newest checkpoint into the run `out`, with every parameter split over `ranks`, as under ZeRO-3."""
    source = candidates(run)[0]
    manifest, folder = read_manifest(source), out / "checkpoints" / source.name
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    shares: list[dict[str, torch.Tensor]] = [{} for _ in range(ranks)]
    for kind, reader in state_readers(source, manifest).items():
        for name in reader._pieces:
            pieces = reader.read(name, manifest.shapes[name]).flatten().chunk(ranks)
            for rank, piece in enumerate(pieces):
                shares[rank][f"{kind}/{name}@{rank * len(pieces[0])}"] = piece
    files = {name: entry for name, entry in manifest.files.items() if not name.endswith(".safetensors")}
    for rank, own in enumerate(shares):
        path = folder / f"rank-{rank:05d}.safetensors"
        digest = write_tensors(path, {key: piece.shape for key, piece in own.items()}, torch.float32, own.values())
        files[path.name] = FileSum(bytes=path.stat().st_size, xxh128=digest)
    write_record(folder / MANIFEST, manifest.replace(files=files))
    return folder
