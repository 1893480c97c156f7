"""sparsereel sweep --sweep=budgets --workdir=runs/budgets

Does a budget for each head beat one density for all? Compare the arms at the densities that they reach.
"""

from sparsereel.experiments.sweeps import Changes, Sweep
from sparsereel.experiments.sweeps._branches import DENSE, DENSITY, UNCAPPED, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    arms: dict[str, Changes] = {
        "fixed": {"sparsity.density": DENSITY},
        "capped": {"sparsity.cap_keys": 0, "sparsity.dispatch": False},
        "heads_by_tiles": {"sparsity.dispatch": False, **UNCAPPED},
        "heads_by_keys": {"sparsity.budget_rule": "keys", "sparsity.dispatch": False, **UNCAPPED},
    }
    return branches(Size.named(size), {"dense": DENSE, **arms})
