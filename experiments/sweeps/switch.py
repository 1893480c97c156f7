"""sparsereel sweep --sweep=switch --workdir=runs/switch

How long should the predictor learn before attention follows it?
"""

from sparsereel.experiments.sweeps import Sweep
from sparsereel.experiments.sweeps._branches import DENSE, DENSITY, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    steps = [round(share * Size.named(size).arm_steps) + 1 for share in (0, 0.1, 0.5, 0.9)]
    arms = {f"step_{step}": {"sparsity.switch_step": step, "sparsity.density": DENSITY} for step in steps}
    return branches(Size.named(size), {"dense": DENSE, **arms})
