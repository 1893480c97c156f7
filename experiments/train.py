"""sparsereel train --config=C --workdir=DIR

Trains a model, and plots its loss and density. The same command resumes an unfinished run.
"""

from pathlib import Path

from absl import flags

from sparsereel.analysis import plot_curves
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
    if not is_leader():
        return
    plot = Path(options.workdir).expanduser() / "curves.png"
    plot_curves(options.workdir).savefig(plot, dpi=120)
    print(f"wrote {plot}")
