"""The writer's replies, kept as they come, so that no command asks for the same one twice."""

import json
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from nexa_ds.keys import key64
from nexa_ds.material.writers import Prompt, Writer, Written
from nexa_ds.terminal import ProgressBar, duration


def replies_to(prompts: Sequence[Prompt], writer: Writer, journal: Path) -> dict[Prompt, Written]:
    """An empty reply is not kept, and so is asked for again by the next command."""
    by_id = {f"{key64(writer.name, prompt.key):016x}": prompt for prompt in prompts}
    ids, replies = {prompt: own for own, prompt in by_id.items()}, {}
    with open(journal, "ab+") as file, closing(ProgressBar()) as bar:
        file.seek(0)
        line = b"\n"
        for line in file:
            with suppress(ValueError, KeyError, TypeError):  # cut by a kill, or for other papers
                record = json.loads(line)
                replies[by_id[record["id"]]] = Written(record["text"], record["is_cut"])
        if not line.endswith(b"\n"):
            file.write(b"\n")
        if replies:
            bar.print(f"{len(replies):,} of {len(ids):,} replies are there from before.")
        left = [prompt for prompt in ids if prompt not in replies]
        started, work, done = time.monotonic(), sum(prompt.max_tokens for prompt in left), 0
        with closing(writer.write(left)) as written:
            for batch in written:
                replies |= batch
                done += sum(prompt.max_tokens for prompt in batch)
                records = ({"id": ids[prompt], **reply._asdict()} for prompt, reply in batch.items() if reply.text)
                file.writelines(json.dumps(record).encode() + b"\n" for record in records)
                file.flush()
                seconds_left = (time.monotonic() - started) * (work - done) / done
                bar.update(done, work, f"{len(replies):,} of {len(ids):,} replies, {duration(seconds_left)} left")
    return replies
