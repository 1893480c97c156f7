"""Locates the runs in a sweep's folder, and reads what they logged."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sparsereel.analysis.sweep_index import SweepIndex
from sparsereel.config.run import RunConfig
from sparsereel.runs.metrics import read_rows
from sparsereel.runs.workdir import Workdir, read_stored_config

_COMPARED: tuple[str, ...] = (
    "step",
    "validation_loss",
    "train_seconds",
    "density",
    "mass_kept",
    "dense_validation_loss",
)
_COMPARED += ("stage", "attention_density", "tile_stretch", "tile_shapes")


class SweepRun(NamedTuple):
    """Locates one run of a sweep, and the files that the sweep keeps beside it."""

    name: str
    path: Path

    @property
    def workdir(self) -> Workdir:
        return Workdir(self.path)

    @property
    def config_file(self) -> Path:
        """Returns the file with the run's own config, so that editing the sweep cannot change a run that is queued."""
        return self.path.with_name(f"{self.path.name}.json")

    @property
    def log_file(self) -> Path:
        return self.path.with_name(f"{self.path.name}.log")

    @property
    def untimed_mark(self) -> Path:
        """Returns the file whose presence says that the run shared its devices, so that its times mean nothing."""
        return self.path.with_name(f"{self.path.name}.untimed")

    @property
    def config(self) -> RunConfig:
        return RunConfig.from_dict(read_stored_config(self.config_file))

    def compared_metrics(self) -> pd.DataFrame:
        """Returns only the columns that runs are compared by, with NaN for gaps, so that a long log fits in memory."""
        file = self.workdir.metrics_file
        rows = read_rows(file) if file.is_file() else ()
        values = np.fromiter((tuple(map(row.get, _COMPARED)) for row in rows), np.dtype((float, len(_COMPARED))))
        if self.untimed_mark.exists():
            values[:, _COMPARED.index("train_seconds")] = math.nan
        return pd.DataFrame(values, columns=_COMPARED, copy=False)


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.trunk = SweepRun("trunk", self.path / "trunk")
        self.index = SweepIndex(self.path)

    def run(self, arm: str, seed: int) -> SweepRun:
        return SweepRun(f"{arm}, seed {seed}", self.path / "runs" / arm / f"seed_{seed}")

    def trunk_phases(self, count: int) -> list[SweepRun]:
        """Returns the runs of a trunk that is trained in so many phases. The last is the trunk itself."""
        earlier = [SweepRun(f"trunk's phase {n}", self.path / f"trunk_phase_{n}") for n in range(1, count)]
        return [*earlier, self.trunk] if count else []

    def planned_trunk(self) -> list[SweepRun]:
        """Returns those of the trunk's phases whose configs have been written."""
        phases = self.trunk_phases(len(list(self.path.glob("trunk_phase_*.json"))) + 1)
        return [run for run in phases if run.config_file.is_file()]

    def runs(self) -> dict[tuple[str, int], SweepRun]:
        """Returns the runs by arm and seed, in the sweep's order."""
        arms, seeds = self.index.arms_and_seeds()
        return {(arm, seed): self.run(arm, seed) for arm in arms for seed in seeds}


def read_sweep(workdir: str | Path) -> pd.DataFrame:
    """Returns a table with a row for each logged step of each run of a sweep.

    A row has the run's `arm` and `seed`, whether it has `finished`, and the step's metrics.
    """
    rows = []
    for (arm, seed), run in SweepFolder(workdir).runs().items():
        file = run.workdir.metrics_file
        if file.is_file():
            finished = run.workdir.has_finished(run.config)
            untimed = {"train_seconds": math.nan} if run.untimed_mark.exists() else {}
            rows += [{"arm": arm, "seed": seed, "finished": finished, **row, **untimed} for row in read_rows(file)]
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=["arm", "seed", "finished", "step"])
