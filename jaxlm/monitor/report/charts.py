"""A report's charts, in Bokeh. Users' text reaches them only as data, which Bokeh shows as text."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from bokeh.models import (
    BasicTickFormatter,
    ColumnDataSource,
    HoverTool,
    NumeralTickFormatter,
    PrintfTickFormatter,
    Range1d,
)
from bokeh.palettes import Category10_10
from bokeh.plotting import figure

from jaxlm.monitor.report.ladder import Fit, JointFit, Laws, column
from jaxlm.monitor.report.runs import RunLog

POINTS = 3000  # on one chart, shared among its runs
CHARTS_OF_A_KIND = 8  # more sources or tasks than this share one chart
POINTS_OF_MANY = 20_000  # on such a chart
BLOW_UP = 3  # times the highest first loss
TITLES = {
    "loss": "Loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens per second",
    "mfu": "MFU",
    "moe_max_load": "Load of the busiest expert",
    "eval_loss": "Held-out loss",
    "eval_ema_loss": "Held-out loss of the moving average",
}
# Each kind of event: its name, its colour, and its marker with the character that looks like it.
EVENTS = {
    "stage": ("stage", "#555555", "diamond", "\u25c6"),
    "skip": ("skipped update", "#e6a100", "x", "\u2715"),
    "rollback": ("rollback", "#d62728", "inverted_triangle", "\u25bc"),
    "resume": ("restart", "#7b3fbf", "square", "\u25a0"),
    "branch": ("branch", "#2e8b57", "triangle", "\u25b2"),
}


def colour(number: int) -> str:
    return Category10_10[number % 10]


def title(key: str) -> str:
    kind, _, name = key.partition("/")
    text = TITLES.get(kind, kind.replace("eval_", "held-out ").replace("_", " ").capitalize())
    return f"{text}: {name}" if name else text


def new_chart(x_label: str, height: int = 240, **options: Any) -> Any:
    tools = "xpan,box_zoom,xwheel_zoom,reset"
    chart: Any = figure(height=height, sizing_mode="stretch_width", tools=tools, active_drag="box_zoom", **options)
    chart.toolbar.logo = None
    chart.toolbar.autohide = True
    chart.outline_line_color = None
    chart.xaxis.axis_label = x_label
    chart.axis.axis_label_text_font_style = "normal"
    chart.axis.minor_tick_line_color = None
    chart.grid.grid_line_color = "#eeeeee"
    return chart


def mark_events(chart: Any, run: RunLog, key: str) -> None:
    """On the curve. All but skips also get a line from top to bottom."""
    curve = run.series[key].finite()
    for kind, (name, ink, marker, _) in EVENTS.items():
        events = run.log.events_of(kind).items
        if not events or not len(curve.steps):
            continue
        steps = [event["step"] for event in events]
        notes = [f"{name}: {event.get('name') or event.get('reason') or run.name}" for event in events]
        source = ColumnDataSource(dict(x=steps, y=np.interp(steps, *curve), note=notes))
        if kind != "skip":
            chart.vspan(x=steps, line_color=ink, line_dash="dashed", line_alpha=0.5)
        if key == "loss":
            marks = chart.scatter("x", "y", source=source, marker=marker, size=10, color=ink, line_width=2)
            chart.add_tools(HoverTool(renderers=[marks], tooltips="step @x{0,0}, @note", visible=False))


def range_without_blow_ups(runs: Sequence[RunLog], key: str) -> Range1d | None:
    """One run that diverges would flatten the others' curves. None if all of them fit on one scale."""
    shown = [run.series[key].finite().values for run in runs if key in run.series]
    starts = [run.series["loss"].finite().values[:1] for run in runs if "loss" in run.series]
    values = np.concatenate([[], *shown])
    highest_start = np.concatenate([[0], *starts]).max()
    is_sane = values <= BLOW_UP * highest_start
    if len(shown) < 2 or highest_start <= 0 or is_sane.all() or not is_sane.any():
        return None
    return Range1d(start=values.min() - 0.05 * highest_start, end=values[is_sane].max() + 0.05 * highest_start)


def curves(runs: Sequence[RunLog], key: str, steps: Range1d) -> Any:
    chart = new_chart("step", 340 if key == "loss" else 240, x_range=steps)
    lines = []
    chart.xaxis.formatter = NumeralTickFormatter(format="0,0")
    marker_sizes = {"loss": 0, "eval_loss": 7} if key == "loss" else {key: 0}
    for number, run in enumerate(runs):
        for name, size in marker_sizes.items():
            if name in run.series:
                x, y = run.series[name].thinned(max(POINTS // len(runs), 100))
                source = ColumnDataSource(dict(x=x.astype(np.int32), y=y.clip(-1e38, 1e38).astype(np.float32)))
                style = dict(source=source, color=colour(number), name=f"{run.name} (held out)" if size else run.name)
                if size or len(x) < 3 or name.startswith(("eval_", "tasks/")):
                    lines.append(chart.scatter("x", "y", size=size or 5, **style, fill_alpha=0.3))
                if not size:
                    lines.append(chart.line("x", "y", line_width=1.5, **style))
        if key in run.series and key in TITLES:
            mark_events(chart, run, key)
    if key in ("loss", "eval_loss"):
        chart.y_range = range_without_blow_ups(runs, key) or chart.y_range
    if key in ("tokens_per_second", "mfu", "lr"):
        chart.y_range.start = 0
    if key == "tokens_per_second":
        chart.yaxis.formatter = NumeralTickFormatter(format="0.[0]a")
    if key == "lr":
        chart.yaxis.formatter = BasicTickFormatter(power_limit_low=-7)
    chart.add_tools(
        HoverTool(renderers=lines, tooltips=[("run", "$name"), ("step", "@x{0,0}"), ("value", "@y")], visible=False)
    )
    return chart


def many_curves(runs: Sequence[RunLog], keys: Sequence[str], steps: Range1d) -> Any:
    """A line for each key of each run, in one renderer: Bokeh's time goes by its objects, and hardly by its points."""
    chart = new_chart("step", x_range=steps)
    chart.xaxis.formatter = NumeralTickFormatter(format="0,0")
    found = [(number, key) for number, run in enumerate(runs) for key in keys if key in run.series]
    points = max(POINTS_OF_MANY // len(found), 20)
    lines = [runs[number].series[key].thinned(points) for number, key in found]
    columns = dict(
        xs=[line.steps.astype(np.int32) for line in lines],
        ys=[line.values.clip(-1e38, 1e38).astype(np.float32) for line in lines],
        x=[line.steps[-1] for line in lines],
        y=[line.values[-1] for line in lines],
        run=[runs[number].name for number, _ in found],
        key=[key.partition("/")[2] for _, key in found],
        ink=[colour(number if len(runs) > 1 else i) for i, (number, _) in enumerate(found)],
    )
    source = ColumnDataSource(columns)
    drawn = [
        chart.multi_line("xs", "ys", source=source, color="ink", line_alpha=0.6),
        chart.scatter("x", "y", source=source, color="ink", size=5, fill_alpha=0.3),  # one evaluation makes no line
    ]
    chart.add_tools(
        HoverTool(renderers=drawn, tooltips=[("run", "@run"), ("of", "@key"), ("last", "@y")], visible=False)
    )
    return chart


def kind_of(key: str) -> str:
    """`eval_loss/SOURCE` is of the kind `eval_loss/`, and `tasks/TASK/acc` of `tasks/acc`."""
    kind, slash, name = key.partition("/")
    return kind + slash + (name.rpartition("/")[2] if kind == "tasks" else "")


def time_charts(runs: Sequence[RunLog]) -> dict[str, Any]:
    """By their titles. They zoom together."""
    found = dict.fromkeys(key for run in runs for key in run.series if key != "tokens")
    last = max(1, *(run.step for run in runs))
    steps = Range1d(start=-0.01 * last, end=1.02 * last)
    kinds = collections.defaultdict(list)
    for key in found:
        kinds[kind_of(key)].append(key)
    charts = {}
    for kind, keys in kinds.items():
        if len(keys) > CHARTS_OF_A_KIND:
            charts[f"{title(kind)}: each of {len(keys):,}"] = many_curves(runs, keys, steps)
        else:
            charts |= {title(key): curves(runs, key, steps) for key in keys}
    return charts


def fit_charts(runs: Sequence[RunLog], fit: Fit | JointFit, against: str, label: str) -> dict[str, Any]:
    """The points and their residuals, each in its run's colour."""
    inks = {run.name: colour(number) for number, run in enumerate(runs)}
    names = [point.name for point in fit.points]
    x = column(fit.points, against)
    columns = dict(
        x=x, loss=column(fit.points, "loss"), residual=fit.residuals, run=names, ink=[inks[n] for n in names]
    )
    charts = {"loss": new_chart(label, x_axis_type="log"), "residual": new_chart(label, x_axis_type="log")}
    along = np.geomspace(x.min() / 1.3, x.max() * 1.3)
    dashed = dict(color="#555555", line_dash="dashed")
    if isinstance(fit, Fit):
        charts["loss"].line(along, fit.at(along), **dashed)
    else:
        for tokens in np.unique(column(fit.points, "tokens")):
            charts["loss"].line(along, fit.at(along, tokens), **dashed)
    charts["residual"].line(along, 0 * along, **dashed)
    for key, chart in charts.items():
        chart.xaxis.ticker = np.geomspace(x.min(), x.max(), 3).tolist()  # Bokeh's own collide
        chart.xaxis.formatter = PrintfTickFormatter(format="%.1e")
        points = chart.scatter("x", key, source=ColumnDataSource(dict(columns)), size=10, color="ink")
        chart.add_tools(HoverTool(renderers=[points], tooltips=[("run", "@run"), (key, f"@{key}")], visible=False))
    return charts


def ladder_charts(runs: Sequence[RunLog], laws: Laws) -> dict[str, Any]:
    """By their titles."""
    charts = {}
    if laws.compute:
        drawn = fit_charts(runs, laws.compute, "compute", "FLOPs")
        charts["Loss against compute"] = drawn["loss"]
        charts["Residuals: loss less the fit"] = drawn["residual"]
    if laws.joint:
        drawn = fit_charts(runs, laws.joint, "parameters", "parameters")
        charts["Loss against size, with a line for each amount of data"] = drawn["loss"]
        charts["Residuals of that fit"] = drawn["residual"]
    return charts
