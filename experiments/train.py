"""sparsereel train --config=C --workdir=DIR

Trains a model, and plots its loss and density, and any offsets. The same command resumes an unfinished run.
A model with two experts trains each in turn, in high_noise/ and low_noise/ within the work directory.
"""

import jax
from absl import flags

from sparsereel.analysis import plot_curves, plot_offsets
from sparsereel.analysis.offsets import has_offsets
from sparsereel.experiments import command_line
from sparsereel.launch.environment import size_memory
from sparsereel.ownership import save_plot
from sparsereel.parallel.processes import is_leader
from sparsereel.planning.resources import needs
from sparsereel.runs.experts import training_runs
from sparsereel.runs.workdir import Workdir
from sparsereel.training import train


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    command_line.define_config(options)
    flags.DEFINE_string(
        "workdir",
        None,
        "Names the folder for the run's config, metrics, checkpoints and samples.",
        options,
        required=True,
    )
    command_line.define_overwrite(options)
    overrides = command_line.parse(options, arguments, __doc__)
    config = command_line.load_for("train", options.config, overrides)
    runs = training_runs(Workdir(options.workdir), config)
    size_memory(needs(config))
    train(config, options.workdir, overwrite=options.overwrite)
    for run, _ in runs:
        plots = {run.curves_plot: plot_curves(run.path)} if is_leader() else {}
        if has_offsets(config) and config.checkpoint.every and jax.process_count() == 1:
            plots[run.offsets_plot] = plot_offsets(run.path)
        for path, figure in plots.items():
            save_plot(figure, path)
            print(f"wrote {path}")
