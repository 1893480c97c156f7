"""sparsereel sweep --sweep=dispatcher --workdir=runs/dispatcher

What is gained by leaving dense the layers that sparsity would not speed up? Under the cap there are seldom any.
"""

from sparsereel.experiments.sweeps import Sweep
from sparsereel.experiments.sweeps._branches import DENSE, UNCAPPED, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    arms = {"on": {"sparsity.dispatch": True, **UNCAPPED}, "off": {"sparsity.dispatch": False, **UNCAPPED}}
    return branches(Size.named(size), {"dense": DENSE, **arms})
