"""sparsereel sweep --sweep=mass --workdir=runs/mass

How much of its attention must a head keep? Every layer follows its uncapped budgets, whether or not that pays.
"""

from sparsereel.experiments.sweeps import Sweep
from sparsereel.experiments.sweeps._branches import DENSE, UNCAPPED, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    freely = {"sparsity.dispatch": False, **UNCAPPED}
    arms = {f"mass_{mass}": {"sparsity.mass": mass, **freely} for mass in (0.95, 0.9, 0.7, 0.5)}
    return branches(Size.named(size), {"dense": DENSE, **arms})
