"""The dashboard's content, as Plotly figures and tables in plain JSON."""

import html
import json
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from nexa_ds.telemetry.health import health
from nexa_ds.telemetry.logs import read_log
from nexa_ds.telemetry.terminal import duration

_POINTS, _RECENT_STEPS, _EVENTS = 1000, 20, 200
_PHASES = ("compute", "communication", "optimizer", "data_wait")
Rows = Sequence[dict[str, Any]]


def dashboard_content(run: Path) -> dict[str, Any]:
    """Build the dashboard's headline figures, health checks, charts and events from a run's logs."""
    metrics, evals, ranks, events = (list(read_log(run, name)) for name in ("metrics", "evals", "ranks", "events"))
    evals = [row for row in evals if row["val_loss"] is not None]
    shown, timed = _thinned(metrics), _thinned(ranks[1:] or ranks)  # the first step compiles, and dwarfs the rest
    domains = sorted({name for row in evals for name in row["val_loss_by_domain"]})
    by_domain = [
        _line(html.escape(name), evals, [row["val_loss_by_domain"].get(name) for row in evals]) for name in domains
    ]
    phases = [
        _line(name.replace("_", " "), timed, [float(np.mean(row[f"{name}_seconds"])) for row in timed])
        | {"stackgroup": "time", "mode": "none"}
        for name in _PHASES
    ]
    charts = [
        _chart(
            "Loss",
            [_column("training", shown, "loss"), _column("validation", evals, "val_loss")],
            "step",
            "nats a token",
        ),
        _chart("Validation loss by domain", by_domain, "step", "nats a token"),
        _chart("Throughput", [_column("throughput", shown, "tokens_per_second")], "step", "tokens a second"),
        _chart("Where step time goes", phases, "step", "seconds, mean over ranks"),
        _chart("Load per rank", _rank_bars(ranks[-_RECENT_STEPS:]), "rank", "seconds a step", barmode="stack"),
        _chart("Data wait", [_column("wait", shown, "data_wait_ms")], "step", "milliseconds"),
        *_expert_charts(evals),
    ]
    for chart in charts[:2]:
        chart["layout"]["shapes"] = _phase_marks(metrics)
    checks = [check._asdict() for check in health(ranks[-_RECENT_STEPS:])]
    return {
        "name": run.resolve().name,
        "headline": _headline(run, metrics, evals),
        "health": checks,
        "charts": charts,
        "events": events[::-1][:_EVENTS],
    }


def _phase_marks(metrics: Rows) -> list[dict[str, Any]]:
    """A labelled vertical line at the first step of each phase of the mixture."""
    line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"width": 1, "dash": "dot", "color": "gray"}}
    label = {"textposition": "end", "textangle": 0, "xanchor": "left", "yanchor": "top", "padding": 4}
    return [
        line | {"x0": row["step"], "x1": row["step"], "label": label | {"text": f"phase {row['phase']}"}}
        for before, row in pairwise([{}, *metrics])
        if row.get("phase") and row["phase"] != before.get("phase")
    ]


def _headline(run: Path, metrics: Rows, evals: Rows) -> list[tuple[str, str]]:
    if not metrics:
        return [("step", "none yet")]
    last, recent = metrics[-1], metrics[-_RECENT_STEPS:]
    figures = [
        ("step", f"{last['step']:,} of {json.loads((run / 'config.json').read_bytes())['nexa']['steps']:,}"),
        ("loss", "not finite" if last["loss"] is None else f"{last['loss']:.3f}"),
        ("tokens a second", f"{np.median([row['tokens_per_second'] for row in recent]):,.0f}"),
        ("FLOPs utilisation", f"{np.median([row['mfu'] for row in recent]):.0%}"),
        ("time left", duration(last["seconds_left"])),
    ]
    if evals:
        figures += [
            ("validation loss", f"{evals[-1]['val_loss']:.3f}"),
            ("specialisation", f"{evals[-1]['specialisation']:.3f}"),
            ("busiest expert", f"{evals[-1]['busiest_expert_load']:.2f} ×"),
            ("dead experts", str(len(evals[-1]["dead_experts"]))),
        ]
    return figures


def _expert_charts(evals: Rows) -> list[dict[str, Any]]:
    load, by_domain = [], []
    if evals:
        counts = np.array(list(evals[-1]["expert_tokens"].values()), float)
        layers, domains = counts.sum(0), counts.sum(1)
        heat = {"type": "heatmap", "colorscale": [[0, "#f3f7fd"], [1, "#12499c"]], "xgap": 1, "ygap": 1}
        load = [
            heat | {"z": (layers / layers.mean(1, keepdims=True)).tolist(), "y": list(map(str, range(len(layers))))}
        ]
        names = [html.escape(name) for name in evals[-1]["expert_tokens"]]
        by_domain = [heat | {"z": (domains / domains.sum(1, keepdims=True)).tolist(), "y": names}]
    charts = [
        _chart("Expert load, over the mean", load, "expert", "layer"),
        _chart("Domain by expert, share of choices", by_domain, "expert", ""),
    ]
    for chart in charts:
        chart["layout"]["yaxis"]["type"] = "category"
    return charts


def _rank_bars(rows: Rows) -> list[dict[str, Any]]:
    rows = [row for row in rows if len(row["tokens"]) == len(rows[-1]["tokens"])]
    if not rows:
        return []
    labels = [
        f"{rank}: {tokens:,.0f} tokens" for rank, tokens in enumerate(np.mean([row["tokens"] for row in rows], 0))
    ]
    return [
        {
            "type": "bar",
            "name": name.replace("_", " "),
            "x": labels,
            "y": np.mean([row[f"{name}_seconds"] for row in rows], 0).tolist(),
        }
        for name in _PHASES
    ]


def _thinned(rows: Rows) -> Rows:
    return rows[:: -max(1, len(rows) // _POINTS)][::-1]


def _column(name: str, rows: Rows, key: str) -> dict[str, Any]:
    return _line(name, rows, [row[key] for row in rows])


def _line(name: str, rows: Rows, values: list[Any]) -> dict[str, Any]:
    return {
        "name": name,
        "x": [row["step"] for row in rows],
        "y": values,
        "mode": "lines" if len(rows) > 30 else "lines+markers",
    }


def _chart(title: str, traces: list[dict[str, Any]], x: str, y: str, **layout: Any) -> dict[str, Any]:
    axes = {
        axis: {"title": {"text": text}, "automargin": True, "zeroline": False}
        for axis, text in (("xaxis", x), ("yaxis", y))
    }
    return {"title": title, "data": traces, "layout": axes | layout}
