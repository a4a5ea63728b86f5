"""Draws the benchmarks' ratios: a line for each peer, with its rows and their geometric mean.

Each file is one benchmark, and is named after it. Rows that are only reported are left out.

usage: plot.py OUT.svg NAME.jsonl...
"""

import json
import math
import sys
from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

AHEAD, BEHIND = "#1f6fb2", "#c4551b"


def read_ratios(paths: list[Path]) -> dict[str, list[float]]:
    ratios: dict[str, list[float]] = {}
    for path in paths:
        for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                against, ratio = str(row["against"]), float(row["ratio"])
                if against.startswith("report:"):
                    continue
                if not 0 < ratio < math.inf:
                    raise ValueError(f"its ratio is {ratio}")
            except (ValueError, KeyError, TypeError) as error:
                sys.exit(f"{path}:{number}: not a row of `scripts/bench NAME --json`: {error}")
            ratios.setdefault(f"{path.stem}: {against}", []).append(ratio)
    return ratios or sys.exit("the files have no rows with a target")


def draw(ratios: dict[str, list[float]]) -> Figure:
    figure = Figure(figsize=(8.5, 0.9 + 0.24 * len(ratios)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="kvloft against its peer: above 1, kvloft is better")
    means = [geometric_mean(rows) for rows in ratios.values()]
    for line, (rows, mean) in enumerate(zip(ratios.values(), means, strict=True)):
        colour = AHEAD if mean >= 1 else BEHIND
        axes.plot(sorted(rows), [line] * len(rows), "|-", color=colour, alpha=0.45)
        axes.plot(mean, line, "o", color=colour)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    axes.set_yticks(range(len(ratios)), list(ratios), parse_math=False)
    axes.set_ylim(len(ratios) - 0.4, -0.6)
    axes.secondary_yaxis("right").set_ticks(range(len(means)), [f"{mean:.3g}×" for mean in means])
    axes.grid(color="#e6e6e6")
    return figure


if __name__ == "__main__":
    # Text stays text, and the same rows give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvloft", "font.size": 9})
    try:
        figure = draw(read_ratios([Path(name) for name in sys.argv[2:]]))
    except (OSError, UnicodeError) as error:
        sys.exit(str(error))
    figure.savefig(sys.argv[1], metadata={"Date": None, "Creator": None})
