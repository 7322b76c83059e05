"""The time that `nexa plan --from-run` predicts from a run's first 20 steps, against that of the whole run."""

import json
import time

from common import nexa, parser, workspace

if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--config", default="tiny")
    flags.add_argument("--steps", type=int, default=300)
    options = flags.parse_args()
    with workspace(options.data, 4096) as (folder, corpus):
        command = ["pretrain", "--config", options.config, "--data", corpus, "--steps", options.steps, "--out"]
        nexa(*command, folder / "trial", "--stop-after", 20)
        predicted = 3600 * json.loads(nexa("plan", "--from-run", folder / "trial", "--json"))["hours"]
        started = time.perf_counter()
        nexa(*command, folder / "whole")
        taken = time.perf_counter() - started
    print(f"Predicted {predicted:.1f} s, and took {taken:.1f} s: {predicted / taken - 1:+.1%}")
