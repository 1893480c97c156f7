"""sparsereel sweep --sweep=attention --workdir=runs/attention

How does each kind of attention compare with dense? DSV and the window read equally many keys, to within a tile.
"""

from sparsereel.experiments.sweeps import Sweep
from sparsereel.experiments.sweeps._branches import DENSE, DENSITY, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    arms = {
        "dsv": {"sparsity.density": DENSITY},
        "window": Size.named(size).window(DENSITY),
        "swin": {"attention.kind": "swin"},
        "deformable": {"attention.kind": "deformable"},
    }
    return branches(Size.named(size), {"dense": DENSE, **arms})
