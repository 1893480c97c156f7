"""sparsereel sweep --sweep=rank --workdir=runs/rank

What rank does the predictor need?
"""

from sparsereel.experiments.sweeps import Sweep
from sparsereel.experiments.sweeps._branches import DENSE, DENSITY, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    arms = {f"rank_{rank}": {"predictor.rank": rank, "sparsity.density": DENSITY} for rank in (2, 4, 16, 32)}
    return branches(Size.named(size), {"dense": DENSE, **arms})
