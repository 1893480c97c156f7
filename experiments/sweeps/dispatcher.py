"""sparsereel sweep --sweep=dispatcher --workdir=runs/dispatcher

What is gained by leaving dense the layers that sparsity would not speed up?
"""

from sparsereel.experiments.sweeps import Sweep
from sparsereel.experiments.sweeps._branches import DENSE, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    arms = {"on": {"sparsity.dispatch": True}, "off": {"sparsity.dispatch": False}}
    return branches(Size.named(size), {"dense": DENSE, **arms})
