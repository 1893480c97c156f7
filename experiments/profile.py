"""sparsereel profile --workdir=DIR [--out=DIR]
sparsereel profile --config=C --config.model.pretrained=PATH --config.data.videos=DIR --out=DIR

Measures the attention of a run's checkpoints, or of a pretrained model, by layer, head, noise level and step. Writes
tables and plots, which `sparsereel.analysis.read_trace` and the notebook open.
"""

from collections.abc import Callable
from pathlib import Path

from absl import flags

from sparsereel.analysis import plot_attention, plot_mass, plot_sparsity, profiling, trace
from sparsereel.errors import InputError
from sparsereel.experiments import command_line, model_flags
from sparsereel.ownership import save_plot

_SUMMARY = ["key_sparsity", "tile_sparsity", "near", "cube_overlap", "density", "mass_kept"]


def main(arguments: list[str]) -> None:
    options = flags.FlagValues()
    model_flags.define(options)
    flags.DEFINE_string("out", None, f"Names the trace's folder. A run's is {trace.IN_A_RUN}/ by default.", options)
    flags.DEFINE_list("steps", None, "Lists the checkpoints to measure. By default all are measured.", options)
    flags.DEFINE_list(
        "noise_levels",
        None,
        "Lists the noise levels to measure, where 1 is pure noise. By default they are 0.3, 0.6 and 0.9, or as far "
        "through an expert's own range.",
        options,
    )
    flags.DEFINE_integer(
        "clips", profiling.CLIPS, "Measures this many held-out crops at each noise level.", flag_values=options
    )
    flags.DEFINE_integer("tiles", profiling.TILES, "Measures this many query tiles in each crop.", flag_values=options)
    flags.DEFINE_list(
        "query",
        None,
        "Chooses the token whose attention is drawn, as frame,row,column. The default is the middle one.",
        options,
    )
    flags.DEFINE_integer(
        "head",
        None,
        "Chooses the head whose attention is drawn. The default is each layer's sparsest.",
        flag_values=options,
    )
    flags.DEFINE_integer("save_layer", None, "Also saves this layer's q, k and v, as qkv.npz.", flag_values=options)
    overrides = command_line.parse(options, arguments, __doc__)
    config = model_flags.read("profile", options, overrides)
    if options.out is None and options.workdir is None:
        raise InputError("with --config, this command needs --out")
    out = Path(options.out or Path(options.workdir, trace.IN_A_RUN)).expanduser()
    trace.check_destination(out)
    found = profiling.profile(
        options.workdir,
        config=config,
        steps=_numbers(options, "steps", int),
        noise_levels=_numbers(options, "noise_levels", float),
        clips=options.clips,
        tiles=options.tiles,
        query=_numbers(options, "query", int),
        head=options.head,
        save_layer=options.save_layer,
    )
    found.save(out)
    for name, plot in {"sparsity": plot_sparsity, "mass": plot_mass, "attention": plot_attention}.items():
        save_plot(plot(found), out / f"{name}.png")
    newest = found.heads[found.heads.step == found.heads.step.max()]
    print(newest.groupby("layer", as_index=False)[_SUMMARY].mean().to_string(index=False, float_format="%.3f"))
    print(f"wrote {out}")


def _numbers[T](options: flags.FlagValues, name: str, kind: Callable[[str], T]) -> list[T] | None:
    """Returns a list flag's values as numbers, or None if it was not given."""
    words = options[name].value
    if words is None:
        return None
    try:
        return [kind(word) for word in words]
    except ValueError as error:
        raise InputError(f"--{name} takes numbers between commas: {error}") from error
