"""sparsereel sweep --sweep=granule --workdir=runs/granule

At one density, what do finer runs of keys gain in quality, and cost in time?
"""

from sparsereel.experiments.sweeps import Sweep
from sparsereel.experiments.sweeps._branches import DENSE, DENSITY, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    arms = {f"granule_{keys}": {"sparsity.granule": keys, "sparsity.density": DENSITY} for keys in (128, 32, 8)}
    return branches(Size.named(size), {"dense": DENSE, **arms})
