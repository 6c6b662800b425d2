"""Puts a report together as one file, with Bokeh's script inside it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from bokeh.embed import components
from bokeh.resources import Resources

from jaxlm.base.errors import DataError
from jaxlm.base.paths import write_whole
from jaxlm.monitor.report.charts import EVENTS, colour, ladder_charts, time_charts
from jaxlm.monitor.report.family import describe_fork, find_ancestors, fork_of, joined_to_parent
from jaxlm.monitor.report.ladder import Laws, fit_laws
from jaxlm.monitor.report.runs import RunLog, read_run

TIME_COLOURS = {
    "steps": "#2e8b57",
    "data_wait": "#e6a100",
    "evaluation": "#1f77b4",
    "saving": "#7b3fbf",
    "compile": "#8c8c8c",
    "start_up": "#c4c4c4",
    "lost": "#d62728",
}
CAUSES = {
    "data_wait": "waits for its data",
    "host_work": "is slow between steps",
    "matmul": "matmul",
    "all_reduce": "all-reduce",
}


class Comparison(NamedTuple):
    """What a sweep knows of its runs."""

    ranking: Sequence[Sequence[str]]  # a table, with its headings first
    metric: str
    finished: Sequence[Path]  # only these count for a scaling law


def seconds_text(seconds: float) -> str:
    return (
        f"{seconds:.1f} s"
        if seconds < 120
        else f"{seconds / 60:.1f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


def summary(run: RunLog) -> dict[str, str]:
    def shown(value: Any, form: str) -> str:
        return format(value, form) if isinstance(value, int | float) else "\u2013"

    speed = run.log.speeds.items
    counts = {name: run.log.events_of(kind).count for kind, (name, *_) in EVENTS.items()}
    return {
        "Steps": f"{run.step:,} of {shown(run.config.get('train.steps'), ',')}",
        "Loss": shown(run.last("loss"), ".4f"),
        "Held-out loss": shown(run.last("eval_loss"), ".4f"),
        "Parameters": shown(run.record.get("parameters"), ","),
        "Tokens": shown(run.last("tokens"), ",.0f"),
        "Median tokens/s": shown(float(np.median(speed)) if len(speed) else None, ",.0f"),
        **{f"{name.capitalize()}s": f"{count:,}" for name, count in counts.items() if name not in ("stage", "branch")},
    }


def time_bar(run: RunLog) -> list[dict[str, Any]]:
    stored = {part: run.seconds.get(part) for part in TIME_COLOURS}
    seconds = {part: x for part, x in stored.items() if isinstance(x, int | float) and x > 0}
    return [
        dict(name=part.replace("_", " "), ink=TIME_COLOURS[part], share=x / sum(seconds.values()), text=seconds_text(x))
        for part, x in seconds.items()
    ]


def suspects(run: RunLog) -> list[dict[str, Any]]:
    """A row for each host or device that a check has named: those with other bits, then the most often named."""
    rows = []
    for event in sorted(run.log.suspects.values(), key=lambda event: (event["event"] != "wrong_bits", -event["times"])):
        fault = CAUSES.get(str(event.get("cause")), "")
        if "device" in event:
            fault = f"device {event['device']}: {fault}"
        if event["event"] == "wrong_bits":
            fault += " gives other bits"
        elif isinstance(event.get("slowdown"), float):
            fault += f" takes {event['slowdown']:.2f} times the usual time"
        elif isinstance(event.get("share"), float):
            fault += f", {event['share']:.0%} of the time"
        host = f"{event.get('host')} (process {event.get('process')})"
        rows.append(dict(host=host, fault=fault, times=event["times"], step=event["step"]))
    return rows


def family_rows(family: Sequence[RunLog], given: int) -> list[dict[str, str]]:
    """Empty if none is a branch. Those after the first `given` are drawn only as ancestors."""
    if not any(map(fork_of, family)):
        return []
    return [
        dict(
            name=run.name,
            ink=colour(i),
            origin=describe_fork(run, family),
            extent=f"; drawn up to step {run.step:,}" * (i >= given),
        )
        for i, run in enumerate(family)
    ]


def names_for(folders: Sequence[Path]) -> list[str]:
    """As short as tells them apart."""
    paths = [folder.resolve() for folder in folders]
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    return [str(path.relative_to(Path(os.path.commonpath(paths)).parent)) for path in paths]


def write_report(
    folders: Sequence[Path], out: Path, remember: bool = False, comparison: Comparison | None = None
) -> Laws:
    """With `remember`, it leaves in each folder what spares the next report from reading the same rows."""
    runs = [read_run(folder, name, remember) for folder, name in zip(folders, names_for(folders), strict=True)]
    if comparison:
        finished = [run for run, folder in zip(runs, folders, strict=True) if folder in comparison.finished]
        laws = fit_laws(finished, comparison.metric)
    else:
        laws = fit_laws(runs)
    keys = dict.fromkeys(key for run in runs for key in run.config)
    settings = {key: [str(run.config.get(key, "")) for run in runs] for key in keys}
    family = [*runs, *find_ancestors(runs)]
    curves = time_charts([joined_to_parent(run, family) for run in family])
    charts = {"curves": curves, "ladder": ladder_charts(runs, laws)}
    everything = charts["curves"] | charts["ladder"]
    script, places = components(everything) if everything else ("", {})
    template = jinja2.Environment(autoescape=True).from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    page = template.render(
        runs=[
            dict(
                name=run.name,
                ink=colour(i),
                summary=summary(run),
                time=time_bar(run),
                suspects=suspects(run),
                events=run.log.last_events,
                count=sum(each.count for each in run.log.events.values()),
            )
            for i, run in enumerate(runs)
        ],
        family=family_rows(family, len(runs)),
        marks=[mark for kind, mark in EVENTS.items() if any(run.log.events_of(kind).items for run in family)],
        charts={part: {title: places[title] for title in each} for part, each in charts.items()},
        script=script,
        formulas=laws.formulas(),
        ranking=comparison and comparison.ranking,
        settings=settings,
        differences={key: values for key, values in settings.items() if len(set(values)) > 1},
        bokeh="\n".join(Resources(mode="inline", components=["bokeh"], log_level="warn").js_raw),
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, page.encode(errors="replace"))
    except OSError as error:
        raise DataError(f"Cannot write {out}: {error.strerror}. Give another --out.") from None
    return laws
