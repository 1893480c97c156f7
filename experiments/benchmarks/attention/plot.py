"""Each sparse arm's speed-up over dense attention, by length: one panel for each density and kind of list."""

from typing import Any

from matplotlib.figure import Figure

from pallas_kernels import TILE


def plot_speedups(rows: list[dict[str, Any]], title: str) -> Figure:
    rows = [row for row in rows if "speedup" in row]
    kinds, densities = (list(dict.fromkeys(row[key] for row in rows)) for key in ("lists", "density"))
    figure = Figure(figsize=(max(6, 3 * len(densities)), 1 + 2.4 * len(kinds)), layout="constrained")
    panels = figure.subplots(len(kinds), len(densities), sharex=True, sharey="col", squeeze=False)
    lines: dict[tuple[str, int], Any] = {}
    for colour, (arm, granule) in enumerate(dict.fromkeys((row["arm"], row["granule"]) for row in rows)):
        for (across, down), axes in (
            ((d, k), panels[i, j]) for i, k in enumerate(kinds) for j, d in enumerate(densities)
        ):
            series = (arm, granule, across, down)
            points = sorted(
                (row["tokens"], row["speedup"])
                for row in rows
                if (row["arm"], row["granule"], row["density"], row["lists"]) == series
            )
            if points:
                (lines[arm, granule],) = axes.plot(*zip(*points, strict=True), marker="o", ms=4, color=f"C{colour}")
    for kind, row_of_panels in zip(kinds, panels, strict=True):
        for density, axes in zip(densities, row_of_panels, strict=True):
            axes.axhline(1 / density, color="grey", linestyle=":")
            axes.set_xscale("log", base=2)
            axes.set_xticks(sorted({row["tokens"] for row in rows}))
            axes.tick_params(labelsize="small")
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.set_title(f"{kind} lists, density {density}", fontsize="medium")
    for axes in panels[0]:
        axes.set_ylim(bottom=0)
    labels = [arm if granule == TILE else f"{arm}, granule {granule}" for arm, granule in lines]
    figure.legend(lines.values(), labels, loc="outside right center")
    figure.suptitle(title)
    figure.supxlabel("tokens", fontsize="medium")
    figure.supylabel("times as fast as dense; dotted is 1 / density", fontsize="medium")
    return figure
