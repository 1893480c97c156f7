"""sparsereel sweep --sweep=study --size=gpu --workdir=runs/study

Does sparse training keep the quality of dense: at its defaults, and at lower densities? docs/study.md has the answer.
The last two arms are the controls, which must do clearly worse for the others to mean anything.
"""

from sparsereel.experiments.sweeps import Changes, Sweep
from sparsereel.experiments.sweeps._branches import DENSE, FIRST_ORDER, NO_ATTENTION, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    sized = Size.named(size)
    tenth, twentieth = ({"sparsity.density": density} for density in (0.1, 0.05))
    arms: dict[str, Changes] = {"dense": DENSE, "dsv": {}, "tenth": tenth, "twentieth": twentieth}
    arms |= {f"{name}_first_order": {**arms[name], **FIRST_ORDER} for name in ("tenth", "twentieth")}
    if size != "cpu":  # A CPU is refused FP8, and its size has too few tiles for the others.
        for name, density in (("tenth", 0.1), ("twentieth", 0.05)):
            arms[f"{name}_calibrated"] = {"sparsity.mean_density": density, **FIRST_ORDER}
            arms[f"{name}_cubes"] = {**arms[name], "sparsity.tile_stretches": (1,)}
        arms["tenth_fp8"] = {**tenth, "model.fp8": True}
    return branches(sized, arms | {"window": sized.window(0.125), "no_attention": NO_ATTENTION})
