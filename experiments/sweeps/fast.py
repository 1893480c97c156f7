"""sparsereel sweep --sweep=fast --size=gpu --workdir=runs/fast

What do the settings of the speed table, a density of 0.1 and then FP8, cost in quality? docs/study.md has the answer.
At the CPU size there is no FP8 arm, since a CPU is refused it.
"""

from sparsereel.experiments.sweeps import Changes, Sweep
from sparsereel.experiments.sweeps._branches import DENSE, DENSITY, Size, branches

_TENTH: Changes = {"sparsity.density": 0.1}


def get_sweep(size: str = "cpu") -> Sweep:
    last: dict[str, Changes] = {"quarter": {"sparsity.density": DENSITY}}
    if size == "gpu":
        last = {"tenth_fp8": {**_TENTH, "model.fp8": True}}
    return branches(Size.named(size), {"dense": DENSE, "tenth": _TENTH, **last})
