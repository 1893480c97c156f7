"""Writes a sweep's tables and plots, from its runs as they stand."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from sparsereel.analysis import comparison, sweep_plots
from sparsereel.analysis.sweep_folder import SweepFolder
from sparsereel.analysis.sweep_index import REPORTS


def report_files(folder: SweepFolder) -> list[Path]:
    """Returns the paths of every table and plot that a report may write."""
    return [folder.path / name for name in REPORTS]


def write_report(folder: SweepFolder, *, overwrite: bool = False, features: str = "") -> list[str]:
    """Prints the table, and writes the files. Returns why any finished runs are left out of them."""
    folder.index.arms_and_seeds()  # another program's folder is refused as such, and not for its files
    folder.index.check_can_replace(report_files(folder), overwrite=overwrite)
    runs, mismatches = comparison.compare(folder.path, features)
    arms = comparison.compare_arms(runs)
    table = comparison.to_markdown(arms)
    left_out = list(mismatches.left_out.values())
    notes = "".join(f"\nNote: {remark}.\n" for remark in (*left_out, *mismatches.doubts))
    contents = {
        "results.md": (table + notes).encode(),
        "results.csv": arms.to_csv(index=False).encode(),
        "runs.csv": runs.to_csv(index=False).encode(),
    }
    if runs.finished.any():
        contents["curves.png"] = _png(sweep_plots.plot_sweep(folder.path))
        if samples := sweep_plots.plot_samples(folder.path):
            contents["samples.png"] = _png(samples)
        if speed := sweep_plots.plot_speed(arms):
            contents["speed.png"] = _png(speed)
    folder.index.write_files({folder.path / name: content for name, content in contents.items()})
    print(table, end="")
    if runs.finished.any():
        print(f"wrote the tables and plots in {folder.path}")
    return left_out


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=120)
    return file.getvalue()
