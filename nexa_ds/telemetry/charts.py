"""The dashboard's content, as Plotly figures and tables in plain JSON."""

import html
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nexa_ds.errors import InputError
from nexa_ds.telemetry.followed import _Followed

_BUCKETS = 512
_PHASES = ("compute", "communication", "optimizer", "data_wait")
_COLOURS = ("#1f6fd0", "#d9650a", "#14864a", "#c22f5b", "#7a4cc2", "#0f8f9c", "#8a6a12", "#30353d")
_DASHES = ("solid", "dash", "dot", "dashdot")
_DOMAINS_DRAWN = 48
Rows = Sequence[dict[str, Any]]


def dashboard_content(run: Path) -> dict[str, Any]:
    """Build the dashboard's state, headline figures, health checks, charts and events from a run's logs."""
    content = _Dashboard([run]).content()
    (own,) = content["runs"]
    return own | content | {"charts": content["charts"] + own["charts"], "shared_charts": len(content["charts"])}


class _Dashboard:
    """Follows runs. Each call of `content` reads only what their logs have gained."""

    def __init__(self, runs: Sequence[Path]) -> None:
        paths = list(dict.fromkeys(Path(os.path.abspath(run)) for run in runs))
        common = os.path.commonpath([path.parent for path in paths])
        self._runs = [_Followed(path, os.path.relpath(path, common)) for path in paths]

    def content(self) -> dict[str, Any]:
        """`charts` overlays the runs, and each of `runs` has its own charts too."""
        try:
            return self._content()
        except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise InputError(f"The logs are damaged beyond a bad line, or cannot be read ({error!r:.200}).") from error

    def _content(self) -> dict[str, Any]:
        for run in self._runs:
            run.update()
        runs = [run.summary() | _style(index) | {"charts": _own_charts(run)} for index, run in enumerate(self._runs)]
        return {
            "time": time.time(),
            "runs": runs,
            "charts": _overlays(self._runs),
            "differences": _differences(self._runs),
        }


def _style(index: int) -> dict[str, str]:
    return {"color": _COLOURS[index % len(_COLOURS)], "dash": _DASHES[index // len(_COLOURS) % len(_DASHES)]}


def _differences(runs: Sequence[_Followed]) -> list[list[str]]:
    """A row for each setting in which the runs differ: its key, and each run's value."""
    known, rows = [run.settings for run in runs if run.settings], []
    for key in dict.fromkeys(key for settings in known for key in settings):
        if any(settings.get(key) != known[0].get(key) for settings in known):
            values = (run.settings.get(key, "unset" if run.settings else "unknown") for run in runs)
            rows.append([key, *(value if isinstance(value, str) else json.dumps(value) for value in values)])
    return rows


def _overlays(runs: Sequence[_Followed]) -> list[dict[str, Any]]:
    def each(draw: Any, key: str) -> list[dict[str, Any]]:
        return [draw(run, run.name, key) | {"line": _style(index)} for index, run in enumerate(runs)]

    losses = each(_column, "loss")
    if len(runs) == 1:
        losses = [losses[0] | {"name": "training"}, _evaluated(runs[0], "validation", "val_loss") | {"line": _style(1)}]
    charts = [_curves("Loss", losses + [trace for run in runs for trace in _not_finite(run)], "nats a token", runs)]
    if len(runs) > 1:
        charts.append(_curves("Validation loss", each(_evaluated, "val_loss"), "nats a token", runs))
    charts.append(_curves("Bits per byte", each(_evaluated, "bits_per_byte"), "on the validation sample", runs))
    for name in dict.fromkeys(name for run in runs for row in run.evals.rows for name in row.get("benchmarks", ())):
        traces = each(lambda run, label, name: _evaluated(run, label, "benchmarks", name, "accuracy"), name)
        charts.append(_curves(f"Benchmark: {name}", traces, "accuracy", runs))
        charts[-1]["layout"]["yaxis"] |= {"tickformat": ".1~%", "minallowed": 0, "maxallowed": 1.02}
    charts.append(_curves("Learning rate", each(_column, "lr"), "", runs))
    charts.append(_curves("Throughput", each(_column, "tokens_per_second"), "tokens a second"))
    for chart in charts[-2:]:
        chart["layout"]["yaxis"]["rangemode"] = "tozero"
    return _drawn(charts)


def _own_charts(run: _Followed) -> list[dict[str, Any]]:
    names, timed = [row["name"] for row in run.domains()][:_DOMAINS_DRAWN], run.ranks.sample
    coloured = sorted(names if len(names) <= len(_COLOURS) else names[:4])  # beyond that, colours would repeat
    by_domain = [_evaluated(run, name, "val_loss_by_domain", name) for name in coloured]
    by_domain = [trace | {"line": _style(index)} for index, trace in enumerate(by_domain)]
    grey = {"line": {"color": "#c3c9d3", "width": 1}, "mode": "lines", "showlegend": False}
    others = [_evaluated(run, name, "val_loss_by_domain", name) | grey for name in names if name not in coloured]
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
    title = "Validation loss by domain" + ": the four highest in colour" * bool(others)
    charts = [
        _curves(title, others + by_domain, "nats a token", [run]),
        *_expert_charts(run, names),
        _curves("Where step time goes", phases, "seconds, mean over ranks"),
        _chart("Load per rank", _rank_bars(run.ranks.rows), "rank", "seconds a step", barmode="stack"),
        _curves("Data wait", [_column(run, "wait", "data_wait_ms")], "milliseconds"),
    ]
    return _drawn(charts)


def _drawn(charts: Rows) -> list[dict[str, Any]]:
    return [chart for chart in charts if any(trace.get("y") for trace in chart["data"])]


def _marks(run: _Followed, index: int, count: int) -> list[dict[str, Any]]:
    """A labelled vertical line where a phase of the mixture, a branch or a change of settings begins."""
    steps, phases = run.columns["step"], np.nan_to_num(run.columns["phase"])
    firsts = [(steps[at], f"phase {phases[at]:.0f}") for at in np.flatnonzero(np.diff(phases, prepend=0) * phases)]
    for stage in reversed(run.stages):
        if stage["kind"] not in ("branch", "change"):
            break
        firsts += [(stage["first_step"], stage["kind"])] * bool(len(steps) and stage["first_step"] <= steps[-1])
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


def _expert_charts(run: _Followed, names: list[str]) -> list[dict[str, Any]]:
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
            "ticktext": list(map(_label, labels)),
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


def _column(run: _Followed, name: str, key: str) -> dict[str, Any]:
    shown = _extremes(run.columns[key])
    return _line(run, name, run.columns["step"][shown], run.columns[key][shown])


def _not_finite(run: _Followed) -> list[dict[str, Any]]:
    """Crosses along the top of the chart, since such a loss has no height."""
    losses = run.columns["loss"]
    if not (lost := np.isnan(losses)).any():
        return []
    steps = run.columns["step"][[at for at in _extremes(lost.astype(float)) if lost[at]]]
    trace = _line(run, "not finite", steps, np.full(len(steps), losses[~lost].max(initial=0)))
    return [trace | {"mode": "markers", "marker": {"symbol": "x", "color": "#b3261e"}}]


def _evaluated(run: _Followed, name: str, *keys: str) -> dict[str, Any]:
    points = []
    for row in run.evals.rows:
        value: Any = row
        for key in keys[:-1]:
            value = value.get(key, {})
        points += [(row["step"], value[keys[-1]])] if keys[-1] in value else []
    steps, values = np.array(points, float).reshape(-1, 2).T
    shown = _extremes(values)
    return _line(run, name, steps[shown], values[shown])


def _line(run: _Followed, name: str, steps: Any, values: Any) -> dict[str, Any]:
    axes, mode = _places(run, steps), "lines" if len(steps) > 30 else "lines+markers"
    return {"name": _label(name), "x": axes.pop("step"), "y": _listed(values), "axes": axes, "mode": mode}


def _places(run: _Followed, steps: Any) -> dict[str, list[Any]]:
    """Where steps lie on each axis that the page offers."""
    at = run.axes["step"].searchsorted(steps).clip(max=len(run.axes["step"]) - 1)
    others = {name: _listed(run.axes[name][at]) if len(run.axes[name]) else [] for name in ("tokens", "hours")}
    return {"step": np.asarray(steps, int).tolist()} | others


def _listed(values: Any) -> list[float | None]:
    return [None if value != value else value for value in np.asarray(values, float).round(8).tolist()]


def _mean(values: list[float | None]) -> float:
    return sum(filter(None, values)) / max(1, len(values))


def _label(name: str) -> str:
    """Plotly reads markup in its labels."""
    return html.escape(name if len(name) <= 32 else f"{name[:16]}…{name[-15:]}", quote=False)


def _curves(title: str, traces: list[dict[str, Any]], unit: str, marked: Sequence[_Followed] = ()) -> dict[str, Any]:
    marks = [mark for index, run in enumerate(marked) for mark in _marks(run, index, len(marked))]
    return _chart(title, traces, "step", unit, shapes=marks) | {"is_curve": True}


def _chart(title: str, traces: list[dict[str, Any]], x: str, y: str, **layout: Any) -> dict[str, Any]:
    axes = {
        axis: {"title": {"text": text}, "automargin": True, "zeroline": False}
        for axis, text in (("xaxis", x), ("yaxis", y))
    }
    return {"title": title, "data": traces, "layout": axes | layout}
