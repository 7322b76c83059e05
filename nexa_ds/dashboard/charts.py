"""The dashboard's content, as Plotly figures and tables in plain JSON."""

import html
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nexa_ds.dashboard.labels import numbered, run_names, shortened
from nexa_ds.dashboard.runs import FollowedRun, differ_in, differences
from nexa_ds.errors import InputError
from nexa_ds.privacy import Redactor

_BUCKETS = 512
_PHASES = ("compute", "communication", "optimizer", "data_wait")
_COLOURS = ("#1f6fd0", "#d9650a", "#14864a", "#c22f5b", "#7a4cc2", "#0f8f9c", "#8a6a12", "#30353d")
_DASHES = ("solid", "dash", "dot", "dashdot")
_DOMAINS_DRAWN = 48
_LABEL_WIDTH = 32
_LOG_SCALE_FROM, _CUT_OFF_FROM = 2, 10  # times the loss at which curves begin
_WHY_BITS = (
    "These runs have different tokenizers, so compare them here: a byte is the same for all, and a token is not."
)
_NOT_COMPARABLE = "Not comparable between these runs, since their tokenizers differ. See bits per byte."
_OTHER_TEXT = "The runs have different corpora, and each is scored on its own. `nexa eval` gives them the same text."
Rows = Sequence[dict[str, Any]]


class Dashboard:
    """Follows runs. Each call of `content` reads only what their logs have gained.

    With `to_send`, the content has no path and no account name.
    """

    def __init__(self, runs: Sequence[Path], to_send: bool = False) -> None:
        paths = list(dict.fromkeys(Path(os.path.abspath(run)) for run in runs))
        self._redactor, names = Redactor(paths) if to_send else None, run_names(paths)
        if self._redactor:
            names = list(map(self._redactor.name, names))
        self._runs = [
            FollowedRun(path, name, self._redactor) for path, name in zip(paths, numbered(names), strict=True)
        ]

    def content(self) -> dict[str, Any]:
        """`charts` overlays the runs, and each of `runs` has its own charts too."""
        try:
            return self._content()
        except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise InputError(f"The logs are damaged beyond a bad line, or cannot be read ({error!r:.200}).") from error

    def _content(self) -> dict[str, Any]:
        for run in self._runs:
            run.update()
        bits_first = differ_in(self._runs, "tokenizer")
        runs = [
            run.summary(bits_first) | _style(index) | {"charts": _own_charts(run)}
            for index, run in enumerate(self._runs)
        ]
        content = {
            "time": time.time(),
            "runs": runs,
            "charts": _overlays(self._runs),
            "differences": differences(self._runs),
        }
        return self._redactor.values(content) if self._redactor else content


def _style(index: int) -> dict[str, str]:
    return {"color": _COLOURS[index % len(_COLOURS)], "dash": _DASHES[index // len(_COLOURS) % len(_DASHES)]}


def _overlays(runs: Sequence[FollowedRun]) -> list[dict[str, Any]]:
    labels = _labels([run.name for run in runs])

    def each(draw: Any, key: str) -> list[dict[str, Any]]:
        return [draw(run, labels[run.name], key) | {"line": _style(index)} for index, run in enumerate(runs)]

    losses = each(_column, "loss")
    if len(runs) == 1:
        losses = [losses[0] | {"name": "training"}, _evaluated(runs[0], "validation", "val_loss") | {"line": _style(1)}]
    loss = _losses("Loss", losses, "nats a token", runs)
    loss["data"] += [trace for run in runs for trace in _not_finite(run, loss["highest"])]
    bits = _losses("Bits per byte", each(_evaluated, "bits_per_byte"), "on the validation sample", runs)
    charts = [loss, bits]
    if len(runs) > 1:
        validation = _losses("Validation loss", each(_evaluated, "val_loss"), "nats a token", runs)
        charts = [loss, validation, bits]
        if differ_in(runs, "tokenizer"):
            charts = [bits, loss, validation]
            for chart, note in zip(charts, (_WHY_BITS, _NOT_COMPARABLE, _NOT_COMPARABLE), strict=True):
                chart["notes"].insert(0, note)
        elif differ_in(runs, "corpus"):
            validation["notes"].append(_OTHER_TEXT)
            bits["notes"].append(_OTHER_TEXT)
    if any("recall" in row for run in runs for row in run.evals.rows):
        charts.append(
            _curves("Recall on held-out questions", each(_evaluated, "recall"), "chance of the right reply", runs)
        )
    if any("general_loss" in row for run in runs for row in run.evals.rows):
        charts.append(
            _curves("Forgetting: loss on general text", each(_evaluated, "general_loss"), "nats a token", runs)
        )
    for name in dict.fromkeys(name for run in runs for row in run.evals.rows for name in row.get("benchmarks", ())):
        traces = each(lambda run, label, name: _evaluated(run, label, "benchmarks", name, "accuracy"), name)
        charts.append(_curves(f"Benchmark: {name}", traces, "accuracy", runs))
        charts[-1]["layout"]["yaxis"] |= {"tickformat": ".1~%", "minallowed": 0, "maxallowed": 1.02}
    charts.append(_curves("Learning rate", each(_column, "lr"), "", runs))
    charts.append(_curves("Throughput", each(_column, "tokens_per_second"), "tokens a second"))
    for chart in charts[-2:]:
        chart["layout"]["yaxis"]["rangemode"] = "tozero"
    return _drawn(charts)


def _own_charts(run: FollowedRun) -> list[dict[str, Any]]:
    names, timed = [row["name"] for row in run.domains()][:_DOMAINS_DRAWN], run.ranks.sample
    coloured = sorted(names if len(names) <= len(_COLOURS) else names[:4])  # beyond that, colours would repeat
    labels = _labels(names)
    by_domain = [_evaluated(run, labels[name], "val_loss_by_domain", name) for name in coloured]
    by_domain = [trace | {"line": _style(index)} for index, trace in enumerate(by_domain)]
    grey = {"line": {"color": "#c3c9d3", "width": 1}, "mode": "lines", "showlegend": False}
    others = [
        _evaluated(run, labels[name], "val_loss_by_domain", name) | grey for name in names if name not in coloured
    ]
    phases = [
        _line(
            run,
            name.replace("_", " "),
            [row["step"] for row in timed],
            [_mean(row[f"{name}_seconds"]) for row in timed],
        )
        | {"stackgroup": "time", "mode": "none"}
        for name in _PHASES
    ]
    title = "Validation loss by domain: the four highest in colour" if others else "Validation loss by domain"
    charts = [
        _losses(title, others + by_domain, "nats a token", [run]),
        *_expert_charts(run, names),
        _curves("Where step time goes", phases, "seconds, mean over ranks"),
        _chart("Load per rank", _rank_bars(run.ranks.rows), "rank", "seconds a step", barmode="stack"),
        _curves("Data wait", [_column(run, "wait", "data_wait_ms")], "milliseconds"),
    ]
    return _drawn(charts)


def _drawn(charts: Rows) -> list[dict[str, Any]]:
    return [chart for chart in charts if any(trace.get("y") for trace in chart["data"])]


def _marks(run: FollowedRun, index: int, count: int) -> list[dict[str, Any]]:
    """A labelled vertical line where a phase of the mixture, a branch or a change of settings begins."""
    steps, phases = run.columns["step"], np.nan_to_num(run.columns["phase"])
    firsts = [(steps[at], f"phase {phases[at]:.0f}") for at in np.flatnonzero(np.diff(phases, prepend=0) * phases)]
    for stage in reversed(run.stages):
        if stage["kind"] not in ("branch", "change"):
            break
        if len(steps) and stage["first_step"] <= steps[-1]:
            firsts.append((stage["first_step"], stage["kind"]))
    colour, marks = _style(index)["color"] if count > 1 else "gray", []
    for step, text in dict(sorted(firsts)[:100]).items():
        text = ", ".join(name for first, name in firsts if first == step)
        label = {"text": text, "textposition": "end", "textangle": 0, "xanchor": "left", "yanchor": "top", "padding": 4}
        line = {
            "type": "line",
            "yref": "paper",
            "y0": 0,
            "y1": 1 - 0.08 * (index % 4),
            "x0": int(step),
            "x1": int(step),
        }
        line |= {"line": {"width": 1, "dash": "dot", "color": colour}, "label": label | {"font": {"color": colour}}}
        marks.append(line | {"axes": _places(run, [step])})
    return marks


def _expert_charts(run: FollowedRun, names: list[str]) -> list[dict[str, Any]]:
    if not names or not (by_domain := run.evals.rows[-1].get("expert_tokens")):
        return []
    layers, domains = np.sum(list(by_domain.values()), 0), np.array([np.sum(by_domain[name], 0) for name in names])
    maps = [
        ("Domain by expert, share of choices", domains / domains.sum(1, keepdims=True), names, ""),
        (
            "Expert load, over the mean",
            layers / layers.mean(1, keepdims=True),
            list(map(str, range(len(layers)))),
            "layer",
        ),
    ]
    heat = {"type": "heatmap", "colorscale": [[0, "#f3f7fd"], [1, "#12499c"]], "xgap": 1, "ygap": 1}
    charts: list[dict[str, Any]] = []
    for title, values, labels, unit in maps:
        rows = list(range(len(labels)))
        trace = heat | {"z": values.round(4).tolist(), "y": rows, "colorbar": {"thickness": 10}}
        charts.append(_chart(title, [trace], "expert", unit) | {"height": max(240, 60 + 15 * len(labels))})
        charts[-1]["layout"]["yaxis"] |= {
            "tickvals": rows,
            "ticktext": list(map(_labels(labels).get, labels)),
            "autorange": "reversed",
        }
    return charts


def _rank_bars(rows: Rows) -> list[dict[str, Any]]:
    if not (rows := [row for row in rows if len(row["tokens"]) == len(rows[-1]["tokens"])]):
        return []
    tokens = np.mean([row["tokens"] for row in rows], 0)
    bars = {"type": "bar", "x": list(range(len(tokens))), "hovertext": [f"{own:,.0f} tokens" for own in tokens]}
    return [
        bars
        | {
            "name": name.replace("_", " "),
            "y": _listed(np.array([row[f"{name}_seconds"] for row in rows], float).mean(0)),
        }
        for name in _PHASES
    ]


def _extremes(values: np.ndarray) -> np.ndarray:
    """The places of the lowest and highest value in each bucket of steps, so that a spike of one step is drawn."""
    if len(values) <= 2 * _BUCKETS:
        return np.arange(len(values))
    width = 1 << (len(values) // _BUCKETS).bit_length()
    buckets = np.append(values, np.full(-len(values) % width, np.nan)).reshape(-1, width)
    lowest, highest = (np.nan_to_num(sign * buckets, nan=-np.inf).argmax(1) for sign in (-1, 1))
    firsts = np.arange(0, len(values), width)
    return np.unique(np.concatenate([firsts + lowest, firsts + highest, [0, len(values) - 1]]))


def _column(run: FollowedRun, name: str, key: str) -> dict[str, Any]:
    shown = _extremes(run.columns[key])
    return _line(run, name, run.columns["step"][shown], run.columns[key][shown])


def _not_finite(run: FollowedRun, height: float) -> list[dict[str, Any]]:
    """Crosses along the top of the chart, since such a loss has no height."""
    if not (lost := np.isnan(run.columns["loss"])).any():
        return []
    steps = run.columns["step"][[at for at in _extremes(lost.astype(float)) if lost[at]]]
    trace = _line(run, "not finite", steps, np.full(len(steps), height))
    return [trace | {"mode": "markers", "marker": {"symbol": "x", "color": "#b3261e"}}]


def _evaluated(run: FollowedRun, name: str, *keys: str) -> dict[str, Any]:
    points = []
    for row in run.evals.rows:
        value: Any = row
        for key in keys[:-1]:
            value = value.get(key, {})
        points += [(row["step"], value[keys[-1]])] if keys[-1] in value else []
    steps, values = np.array(points, float).reshape(-1, 2).T
    shown = _extremes(values)
    return _line(run, name, steps[shown], values[shown])


def _line(run: FollowedRun, name: str, steps: Any, values: Any) -> dict[str, Any]:
    axes, mode = _places(run, steps), "lines" if len(steps) > 30 else "lines+markers"
    return {"name": name, "x": axes.pop("step"), "y": _listed(values), "axes": axes, "mode": mode}


def _places(run: FollowedRun, steps: Any) -> dict[str, list[Any]]:
    """Where steps lie on each axis that the page offers."""
    at = np.append(0, run.axes["step"]).searchsorted(steps).clip(max=len(run.axes["step"]))  # step 0 is at 0 on each
    others = {name: _listed(np.append(0, run.axes[name])[at]) for name in ("tokens", "hours")}
    return {"step": np.asarray(steps, int).tolist()} | others


def _listed(values: Any) -> list[float | None]:
    return [None if value != value else value for value in np.asarray(values, float).round(8).tolist()]


def _mean(values: list[float | None]) -> float:
    return sum(filter(None, values)) / max(1, len(values))


def _labels(names: Sequence[str]) -> dict[str, str]:
    """Plotly reads markup in its labels."""
    return {name: html.escape(label, quote=False) for name, label in shortened(names, _LABEL_WIDTH).items()}


def _losses(title: str, traces: list[dict[str, Any]], unit: str, marked: Sequence[FollowedRun]) -> dict[str, Any]:
    """Curves that should fall. One that has soared would flatten the others, so the scale then is logarithmic."""
    curves = [own for trace in traces if (own := [value for value in trace["y"] if value and value > 0])]
    chart = _curves(title, traces, unit, marked)
    chart.update(notes=[], highest=max(map(max, curves), default=1))
    if not curves:
        return chart
    # Curves begin at different heights. One that had soared by its first point must not set the scale.
    began = max(own[0] for own in curves)
    began = min(began, _CUT_OFF_FROM * min(own[0] for own in curves))
    if chart["highest"] > _LOG_SCALE_FROM * began:
        chart["layout"]["yaxis"] |= {
            "type": "log",
            "dtick": "D2",
            "minorloglabels": "complete",
            "title": {"text": f"{unit}, log scale"},
        }
    if chart["highest"] > _CUT_OFF_FROM * began:
        chart["notes"].append(f"A curve leaves the chart, and reaches {chart['highest']:.3g}.")
        chart["highest"] = _CUT_OFF_FROM * began
        chart["layout"]["yaxis"]["range"] = np.log10([0.9 * min(map(min, curves)), 1.2 * chart["highest"]]).tolist()
    return chart


def _curves(title: str, traces: list[dict[str, Any]], unit: str, marked: Sequence[FollowedRun] = ()) -> dict[str, Any]:
    marks = [mark for index, run in enumerate(marked) for mark in _marks(run, index, len(marked))]
    return _chart(title, traces, "step", unit, shapes=marks) | {"is_curve": True}


def _chart(title: str, traces: list[dict[str, Any]], x: str, y: str, **layout: Any) -> dict[str, Any]:
    axes = {
        axis: {"title": {"text": text}, "automargin": True, "zeroline": False}
        for axis, text in (("xaxis", x), ("yaxis", y))
    }
    return {"title": title, "data": traces, "layout": axes | layout}
