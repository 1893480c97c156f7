"""sparsereel sweep --sweep=study --size=gpu --workdir=runs/study

Does sparse training keep the quality of dense: at its defaults, and at lower densities? docs/study.md has the answer.
The last two arms are the controls, which must do clearly worse for the others to mean anything.
"""

from sparsereel.experiments.sweeps import Changes, Sweep
from sparsereel.experiments.sweeps._branches import DENSE, NO_ATTENTION, POOLED, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    sized = Size.named(size)
    tenth, twentieth = ({"sparsity.density": density} for density in (0.1, 0.05))
    arms: dict[str, Changes] = {"dense": DENSE, "dsv": {}, "tenth": tenth, "twentieth": twentieth}
    arms |= {"tenth_pooled": {**tenth, **POOLED}, "twentieth_pooled": {**twentieth, **POOLED}}
    if size == "gpu":  # a CPU is refused FP8
        arms["tenth_pooled_fp8"] = {**tenth, **POOLED, "model.fp8": True}
    return branches(sized, arms | {"window": sized.window(0.125), "no_attention": NO_ATTENTION})
