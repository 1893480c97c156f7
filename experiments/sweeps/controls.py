"""sparsereel sweep --sweep=controls --workdir=runs/controls

Can this setting tell methods apart? Run it first: if these arms do about as well as dense, the model makes little use
of its attention, and no other sweep's losses mean much.
"""

from sparsereel.experiments.sweeps import Sweep
from sparsereel.experiments.sweeps._branches import DENSE, NO_ATTENTION, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    arms = {"window": Size.named(size).window(0.125), "no_attention": NO_ATTENTION}
    return branches(Size.named(size), {"dense": DENSE, **arms})
