"""sparsereel sweep --sweep=dropped --workdir=runs/dropped

Does one pooled key for each dropped key block win back what sparsity loses, does the first-order term add to that, and
at what cost in time?
"""

from sparsereel.experiments.sweeps import Sweep
from sparsereel.experiments.sweeps._branches import DENSE, DENSITY, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    arms = {
        f"{keys}_{density}": {"sparsity.dropped_keys": keys, "sparsity.density": density}
        for density in (DENSITY, DENSITY / 2)
        for keys in ("ignored", "pooled", "first_order")
    }
    return branches(Size.named(size), {"dense": DENSE, **arms})
