"""sparsereel sweep --sweep=budgets --workdir=runs/budgets

Does a budget for each head beat one density for all? Compare the arms at the densities that they reach.
"""

from sparsereel.experiments.sweeps import Changes, Sweep
from sparsereel.experiments.sweeps._branches import DENSE, DENSITY, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    arms: dict[str, Changes] = {
        "fixed": {"sparsity.density": DENSITY},
        "fixed_double": {"sparsity.density": 2 * DENSITY},
        "heads_by_tiles": {"sparsity.budget_rule": "tiles", "sparsity.mass": 0.6, "sparsity.dispatch": False},
        "heads_by_keys": {"sparsity.budget_rule": "keys", "sparsity.dispatch": False},
    }
    return branches(Size.named(size), {"dense": DENSE, **arms})
