"""sparsereel train --config=C --workdir=DIR

Trains a model, and plots its loss and density, and any offsets. The same command resumes an unfinished run.
"""

from pathlib import Path

import jax
from absl import flags

from sparsereel.analysis import plot_curves, plot_offsets
from sparsereel.experiments import command_line
from sparsereel.launch.environment import size_pinned_pool
from sparsereel.parallel.processes import is_leader
from sparsereel.training import train
from sparsereel.training.resources import needs


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    command_line.define_config(options)
    flags.DEFINE_string("workdir", None, "The folder for the run's config, metrics, checkpoints and samples.", options)
    overrides = command_line.parse(options, arguments, __doc__)
    config = command_line.load_config(options.config, overrides)
    size_pinned_pool(needs(config).pool)
    train(config, options.workdir)
    plots = {"curves.png": plot_curves(options.workdir)} if is_leader() else {}
    if "deformable" in config.attention.pattern and config.checkpoint.every and jax.process_count() == 1:
        plots["offsets.png"] = plot_offsets(options.workdir)
    for name, figure in plots.items():
        figure.savefig(path := Path(options.workdir).expanduser() / name, dpi=120)
        print(f"wrote {path}")
