"""sparsereel bench NAME

Runs one benchmark:

  attention   times the attention kernels, beside cuDNN and other sparse kernels
  selection   times the choice of keys, beside XLA's top_k
  deformable  times both forms of deformable attention, beside dense attention
  step        times a whole training step and sampling step, under each kind of attention
  real        measures the drop-in's error on a published model's attention and features
  offload     times a whole training step, with the state on the GPU, offloaded and streamed
  break_even  finds the density at which sparse attention stops being faster, at each length
  parallel    counts the bytes that each scheme of context parallelism sends, on recorded selections
  compiled    reports a training step's memory and overlap, compiled for H100s that need not be there
  prepare     measures the time and memory of preparing, by the number of clips
  endurance   measures the step time and host memory over a long run

`sparsereel bench NAME --help` lists a benchmark's flags.
"""

from sparsereel.errors import unknown_name
from sparsereel.experiments.benchmarks import (
    break_even,
    compiled,
    deformable,
    endurance,
    offload,
    preparation,
    real,
    selection,
    step,
)
from sparsereel.experiments.benchmarks.attention import command as attention
from sparsereel.experiments.benchmarks.parallel import command as parallel

_BENCHMARKS = {
    "attention": attention.main,
    "selection": selection.main,
    "deformable": deformable.main,
    "step": step.main,
    "real": real.main,
    "offload": offload.main,
    "break_even": break_even.main,
    "parallel": parallel.main,
    "compiled": compiled.main,
    "prepare": preparation.main,
    "endurance": endurance.main,
}


def main(arguments: list[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        print(__doc__)
    elif name in _BENCHMARKS:
        _BENCHMARKS[name](rest)
    else:
        raise unknown_name("benchmark", name, _BENCHMARKS)
