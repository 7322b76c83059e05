"""Plot a task's score."""

import html
from pathlib import Path

from plotly import graph_objects as go
from plotly.subplots import make_subplots

from nexa_ds.storage.pages import write_page
from nexa_ds.tasks.base import Score


def write_plot(score: Score, title: str, path: Path) -> None:
    """Write the metrics and curves as a self-contained HTML page."""
    figure = make_subplots(rows=1 + len(score.curves), subplot_titles=["Scores", *map(html.escape, score.curves)])
    for name, metrics in (("model", score.model), (score.baseline_name, score.baseline)):
        figure.add_trace(go.Bar(name=html.escape(name), x=list(metrics), y=list(metrics.values())), 1, 1)
    for row, curves in enumerate(score.curves.values(), 2):
        for label, values in curves.items():
            figure.add_trace(go.Scatter(name=html.escape(label), y=values, mode="lines+markers"), row, 1)
    figure.update_layout(title=html.escape(title), height=150 + 260 * (1 + len(score.curves)), template="plotly_white")
    write_page(path, figure.to_html())
