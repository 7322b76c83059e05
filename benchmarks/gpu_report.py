"""Everything that a GPU can show, within a few minutes, written to gpu-report.md. Run it with `make gpu-report`.

Each part is a process of its own, with a time limit. Checks run side by side, and then timings one at a time.
Without a GPU it runs small models on the CPU, which shows that the report works and nothing about GPUs.
"""

import argparse
import contextlib
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions
from pathlib import Path

import psutil

from nexa_ds.cluster.environment import place_compile_caches
from nexa_ds.errors import NexaError
from nexa_ds.storage.files import write_text

_HERE = Path(__file__).parent
# The parts of a stage run side by side. A stage has its share of the time, and whatever earlier ones left over.
_STAGES = {
    ("tests", "kernels", "agreement", "resume", "oom", "nvml", "memory", "compile"): 180,
    ("choices",): 70,  # before the runs that use its result
    ("mini",): 70,
    ("cot",): 95,
    ("ultramax",): 70,
    ("experts",): 80,
}
_PARTS = [part for stage in _STAGES for part in stage]
_PACKAGES = ("torch", "triton", "transformers", "deepspeed", "flash-attn", "flash-attn-3", "flash-attn-4")
_LOG_LINES = 25


def _heading(gpus: int) -> str:
    import torch

    found = {(package.name or "").replace("_", "-").lower(): package.version for package in distributions()}
    versions = [
        f"Python {platform.python_version()}",
        *(f"{name} {found[name]}" for name in _PACKAGES if name in found),
    ]
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    host = (
        f"{processor[1] if processor else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB"
    )
    if not gpus:
        title = (
            "# GPU report: CPU rehearsal\n\n**No GPU was used.** The models are small, and no figure here is a GPU's."
        )
        return f"{title}\n\n- Host: {host}\n- Versions: {', '.join(versions)}\n"
    gpu = torch.cuda.get_device_properties(0)
    driver = Path("/proc/driver/nvidia/version")
    number = re.search(r"\d+\.\d+(\.\d+)?", driver.read_text()) if driver.exists() else None
    versions += [f"CUDA {torch.version.cuda}", f"driver {number[0] if number else 'unknown'}"]
    card = f"{gpus} x {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, sm{gpu.major}{gpu.minor}"
    return f"# GPU report\n\n- GPU: {card}\n- Host: {host}\n- Versions: {', '.join(versions)}\n"


def _run_stage(parts: Sequence[str], folder: Path, corpus: Path, deadline: float) -> Iterator[tuple[str, str]]:
    """Each part's name and section, as it ends."""
    env = os.environ | {"PYTHONUNBUFFERED": "1"}
    if len(parts) > 1:
        env["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // len(parts)))
    started, running = time.monotonic(), {}
    try:
        for part in parts:
            (folder / part).mkdir()
            command: list[str | Path] = [sys.executable, _HERE / "report_parts.py", part, folder / part, corpus]
            with open(folder / f"{part}.md", "w") as out, open(folder / f"{part}.log", "w") as log:
                running[part] = subprocess.Popen(command, stdout=out, stderr=log, env=env, start_new_session=True)
        while running:
            time.sleep(0.2)
            for part, process in list(running.items()):
                status = process.poll()
                if status is not None or time.monotonic() > deadline:
                    _end(running.pop(part))
                    yield part, _section(part, folder, status, time.monotonic() - started)
    finally:
        for process in running.values():
            _end(process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    """With all that it started. Ranks and kernel trials are in sessions of their own."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True) if process.returncode is None else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _section(part: str, folder: Path, status: int | None, seconds: float) -> str:
    verdict = {0: "passed in", None: "FAILED: out of time after"}.get(status, "FAILED after")
    body = (folder / f"{part}.md").read_text(errors="replace").strip()
    log = (folder / f"{part}.log").read_text(errors="replace").splitlines()[-_LOG_LINES:]
    if status != 0 and log:
        body += "\n\n" + "\n".join(f"    {line[:400]}" for line in log)
    return f"## {part}: {verdict} {seconds:.0f} s\n\n{body}\n"


def _earlier_sections(report: Path, heading: str) -> dict[str, str]:
    """Parts that are run alone update a report from the same hardware and versions."""
    first, *sections = re.split(r"\n(?=## )", report.read_text() if report.exists() else "")
    return {re.split(r"[ :]", section)[1]: section for section in sections} if first == heading else {}


def _corpus(data: str | None, folder: Path) -> Path:
    """The built-in text is joined into long documents, as short ones would spare Nexa most of its attention."""
    from nexa_ds.corpus.store import is_corpus
    from nexa_ds.ingest.builtin import builtin_file
    from nexa_ds.ingest.columns import read_columns
    from nexa_ds.ingest.prepare import Options, prepare

    if data and is_corpus(Path(data)):
        return Path(data).resolve()
    if not data:
        for index, (_, (domain, text)) in enumerate(read_columns(builtin_file(), print, ("domain",), ("text",))):
            (folder / "text" / domain).mkdir(parents=True, exist_ok=True)
            with open(folder / "text" / domain / f"{index // 200}.txt", "a") as document:
                print(text, end="\n\n", file=document)
    prepare([data or str(folder / "text")], folder / "corpus", Options(vocab_size=4096))
    return folder / "corpus"


def main() -> int:
    started = time.monotonic()
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(_PARTS)} (default: all)")
    flags.add_argument("--data", help="a corpus or raw text (default: the built-in corpus)")
    flags.add_argument("--minutes", type=float, help="for the whole report (default: 8 on a GPU, 30 on a CPU)")
    flags.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    options = flags.parse_args()
    if unknown := set(options.parts) - set(_PARTS):
        flags.error(f"there is no part {', '.join(sorted(unknown))}. Choose from {', '.join(_PARTS)}.")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))  # so that the parts end too
    place_compile_caches()
    from nexa_ds.cluster.devices import usable_gpus

    gpus = usable_gpus()
    heading = _heading(gpus)
    sections = _earlier_sections(options.out, heading) if options.parts else {}
    stages = {tuple(p for p in stage if p in (options.parts or _PARTS)): share for stage, share in _STAGES.items()}
    stages.pop((), None)
    seconds, spent, failed = 0.96 * 60 * (options.minutes or (8 if gpus else 30)), 0, []
    with tempfile.TemporaryDirectory(prefix="nexa-report-") as name:
        corpus = _corpus(options.data, Path(name))
        for stage, share in stages.items():
            spent += share
            for part, section in _run_stage(
                stage, Path(name), corpus, started + seconds * spent / sum(stages.values())
            ):
                sections[part], verdict = section, section.partition("\n")[0].removeprefix("## ")
                if "FAILED" in verdict:
                    failed.append(part)
                write_text(options.out, "\n".join([heading, *(sections[p] for p in _PARTS if p in sections)]))
                print(verdict, flush=True)
    print(f"Wrote {options.out} in {time.monotonic() - started:.0f} s" + (", on the CPU." if not gpus else "."))
    if failed:
        print(*(sections[part] for part in failed), sep="\n")
        print(f'To run those again, with more time: make gpu-report PARTS="{" ".join(failed)}"')
    return int(bool(failed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except NexaError as error:
        print(f"nexa: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
