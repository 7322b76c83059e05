"""All that decides a run's next step."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from nexa_ds.config import RunConfig
from nexa_ds.corpus.store import Corpus
from nexa_ds.dispatch.order import Position
from nexa_ds.dispatch.schedule import Mixtures
from nexa_ds.dispatch.shuffle import DomainHistory
from nexa_ds.run.progress import Progress


class Reading(NamedTuple):
    """What decides the data order, beside the seed, the mixture and the cursor."""

    phases: Mapping[int, Sequence[float]]  # each one's shares, by its first step
    histories: Mapping[str, DomainHistory]  # by domain
    absent: Mapping[str, Position]  # the places of domains that have left the corpus


@dataclass(frozen=True)
class StartingPoint:
    """A run's config, corpus, mixture, experts' domains, position and weights, and how it came by them."""

    config: RunConfig  # with the vocabulary's size filled in
    corpus: Corpus
    shares: list[float]  # before any phase
    experts: dict[str, list[int]]
    progress: Progress
    sources: dict[str, Any]  # readers of the weights and, on a resume, the optimizer's state
    init_from: list[str]  # as it was typed, and resolved
    reading: Reading = Reading({}, {}, {})
    branch_from: dict[str, Any] | None = None
    data_names: list[str] = field(default_factory=list)  # of --data, without their folders
    lineage: list[dict[str, Any]] = field(default_factory=list)
    fitted: dict[str, Any] = field(default_factory=dict)  # the settings that followed the corpus and the parent
    parent_has_moved: str = ""  # a notice, if the name that the run began from now means other weights

    @property
    def mixtures(self) -> Mixtures:
        return Mixtures(self.shares, self.reading.phases)

    def description(self, run: Path | None = None) -> dict[str, Any]:
        """What a checkpoint's manifest says of the run. With `run`, the corpus is found again after both have moved."""
        corpus = {
            "paths": list(map(str, self.corpus.paths)),
            "fingerprint": self.corpus.fingerprint,
            "tokenizer_fingerprint": self.corpus.tokenizer_fingerprint,
            "domains": self.corpus.domains,
            "shares": self.shares,
            "names": self.data_names,
            "phases": list(self.reading.phases.items()),
            "order": {name: asdict(history) for name, history in self.reading.histories.items()},
            "absent": dict(self.reading.absent),
        }
        return {
            "config": self.config.model_dump(mode="json"),
            "corpus": corpus | ({"run": str(run.resolve())} if run else {}),
            "experts": self.experts,
            "init_from": self.init_from,
            "branch_from": self.branch_from,
            "lineage": self.lineage,
            "fitted": self.fitted,
        }
