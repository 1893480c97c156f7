"""sparsereel sweep --sweep=S --workdir=DIR [--config.KEY=VALUE]

Trains each arm of a sweep with each seed, one after another, and tabulates their final held-out losses. The same
command goes on with an unfinished sweep. --config.KEY=VALUE changes every arm.
"""

import re
import statistics
from pathlib import Path

from absl import flags

from sparsereel.analysis import read_metrics
from sparsereel.errors import InputError
from sparsereel.experiments import command_line
from sparsereel.experiments.sweeps import Sweep
from sparsereel.files import replacing
from sparsereel.launch.environment import size_pinned_pool
from sparsereel.training import RunConfig, train
from sparsereel.training.resources import needs

_PACKAGED = Path(__file__).with_name("sweeps")


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    flags.DEFINE_string("sweep", None, "A packaged sweep, or a Python file with get_sweep().", options)
    flags.DEFINE_string("workdir", None, "The folder for the runs and the table.", options)
    overrides = command_line.parse(options, arguments, __doc__)
    sweep, root = command_line.call_file(options.sweep, "sweep", _PACKAGED, Sweep), Path(options.workdir).expanduser()
    runs = _runs(sweep, overrides)
    size_pinned_pool(max(needs(config).pool for config in runs.values()))
    losses: dict[str, list[float]] = {arm: [] for arm in sweep.arms}
    for (arm, seed), config in runs.items():
        print(f"{arm}, seed {seed}", flush=True)
        train(config, workdir := root / arm / f"seed_{seed}")
        if "validation_loss" not in (last := read_metrics(workdir)[-1]):
            raise InputError(f"{workdir} has no held-out loss to compare: it needs two or more clips")
        losses[arm].append(last["validation_loss"])
    with replacing(root / "results.md") as partial:
        partial.write_text(table := _tabulate(sweep, losses))
    print(table, end="")


def _runs(sweep: Sweep, overrides: list[str]) -> dict[tuple[str, int], RunConfig]:
    """Every config is checked before the first run starts."""
    if not (sweep.arms and sweep.seeds) or len(set(sweep.seeds)) < len(sweep.seeds):
        raise InputError("a sweep needs one or more arms, and one or more distinct seeds")
    for arm, changes in sweep.arms.items():
        if not re.fullmatch(r"\w[\w.=-]*", arm):
            raise InputError(f"an arm's name is a folder's, so it takes letters, digits and _.=- alone, not {arm!r}")
        if taken := sorted(command_line.overridden_keys(overrides) & {"seed", *changes}):
            raise InputError(f"the sweep sets {taken[0]} itself, so --config.{taken[0]} would have no effect")
    base = command_line.load_config(sweep.config, overrides)
    runs = {(arm, n): base.changed({**changes, "seed": n}) for n in sweep.seeds for arm, changes in sweep.arms.items()}
    if not all(config.validation.every and config.data.validation_share for config in runs.values()):
        raise InputError("a sweep compares held-out losses, so it needs validation.every and data.validation_share")
    return runs


def _tabulate(sweep: Sweep, losses: dict[str, list[float]]) -> str:
    heading = ["Held-out loss", *(f"Seed {seed}" for seed in sweep.seeds), "Mean"]
    rows = [[arm, *(f"{loss:.5f}" for loss in (*own, statistics.mean(own)))] for arm, own in losses.items()]
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))
