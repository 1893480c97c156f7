"""sparsereel sweep --sweep=tolerance --size=gpu --workdir=runs/tolerance

What density does each tolerance give a trained model, and what does that cost its samples, with no tuning?
"""

from sparsereel.experiments.sweeps import Changes, Sweep
from sparsereel.experiments.sweeps._branches import UNTUNED_DENSE, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    sized = Size.named(size)
    untuned = sized.after_warm_up(0)
    arms: dict[str, Changes] = {f"error={most}": {**untuned, "sparsity.tolerance": most} for most in (0.02, 0.03, 0.05)}
    return branches(sized, {"dense": UNTUNED_DENSE, **arms})
