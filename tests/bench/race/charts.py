"""Draws the results files in out/. The manual's copies: python -m tests.bench.race.charts docs/images"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from tests.bench.race.ours import STAGES
from tests.bench.race.results import OUT, Results

OURS, THEIRS = "#1f6fb2", "#9aa3ab"
STAGE_COLOURS = "#1f6fb2", "#e69f00"


def axes_for(rows, title, unit):
    axes = Figure(figsize=(9, 1.3 + 0.36 * len(rows)), layout="constrained").subplots()
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlabel=unit, ylim=(len(rows) - 0.4, -0.6))
    axes.figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def medians(results, title):
    rows = sorted(results.rows, key=results.median)
    axes = axes_for(rows, title, "seconds (bar: median; dots: trials)")
    for place, row in enumerate(rows):
        values, median = results.values(row), results.median(row)
        axes.barh(place, median, 0.65, color=OURS if row.startswith("Tenure") else THEIRS)
        axes.plot(values, [place] * len(values), "k.", markersize=3)
        text = f"{median:.2f} s" if median >= 0.5 else f"{1000 * median:.0f} ms"
        axes.annotate(f"{text}, n={len(values)}", (max(values), place), (6, -3.5), textcoords="offset points")
    axes.set_xlim(0, 1.25 * max(max(results.values(row)) for row in rows))
    return axes.figure


def stages(results):
    rows = [row for row in results.rows if results.values(row, STAGES[0])]
    axes = axes_for(rows, "After the lease has run out: where the time goes", "milliseconds (median of each stage)")
    starts = [0.0] * len(rows)
    for stage, colour in zip(STAGES[1:], STAGE_COLOURS, strict=True):
        widths = [max(0.0, 1000 * results.median(row, stage)) for row in rows]
        axes.barh(range(len(rows)), widths, 0.65, starts, color=colour, label=stage)
        starts = [start + width for start, width in zip(starts, widths, strict=True)]
    axes.figure.legend(loc="outside lower center", ncols=len(STAGE_COLOURS), frameon=False)
    return axes.figure


def draw(folder=OUT):
    titles = {
        "failover": "The leader's node dies: time to the first answer through the Service",
        "handover": "The leader changes: longest pause between two answers",
        "recipes": "The leader's process dies in silence: time to the next leader, on ZooKeeper",
    }
    for name, title in titles.items():
        if (results := Results(name)).rows:
            medians(results, title).savefig(folder / f"{name}.png", dpi=110)
    if any(STAGES[0] in trials[0] for trials in Results("failover").rows.values()):
        stages(Results("failover")).savefig(folder / "failover-stages.png", dpi=110)


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
