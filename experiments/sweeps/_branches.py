"""Builds what the packaged ablations share: one dense run, the trunk, from whose weights short arms go on."""

from collections.abc import Mapping
from typing import NamedTuple

from sparsereel.errors import unknown_name
from sparsereel.experiments.sweeps import Changes, Sweep

DENSE = {"attention.kind": "dense"}
NO_ATTENTION = {"attention.kind": "swin", "attention.swin_window": (1, 1, 1)}  # a token reads itself alone
UNCAPPED = {"sparsity.cap_density": 1.0}
IGNORING = {"sparsity.dropped_keys": "ignored"}
LORA = {"lora.rank": 32}
UNTUNED_DENSE = {**DENSE, **LORA, "steps": 1, "optimizer.learning_rate": 1e-12}  # its one step changes nothing
DENSITY = 0.25  # The arms that fix their density use this one.


class Size(NamedTuple):
    """Holds the config and the step counts of an ablation at one scale, for a CPU or for a GPU."""

    config: str
    changes: Changes
    trunk_changes: Changes
    trunk_steps: int
    arm_steps: int
    window_shares: Mapping[float, float]  # For each density, this is the window_share that gives it on this grid.

    @classmethod
    def named(cls, name: str) -> "Size":
        """Returns the size that `--size` names."""
        if name not in _SIZES:
            raise unknown_name("size", name, _SIZES)
        return _SIZES[name]

    def after_warm_up(self, steps: int) -> Changes:
        """Returns the changes for an arm that trains its predictors on the frozen trunk, and then so many steps."""
        warm_up = self.arm_steps // 5
        return {"predictor.warmup_steps": warm_up, "steps": warm_up + steps}

    def window(self, density: float) -> Changes:
        """Returns the changes for window attention that reads this share of the keys."""
        return {"attention.kind": "window", "attention.window_share": self.window_shares[density]}


# A model learns to use attention far sooner on many small crops. The zoom keeps things about their size in pixels.
_SMALL_CROPS = {"data.height": 64, "data.width": 64, "data.zoom": 4.0, "data.batch_size": 8, "validation.batches": 6}
_FROM_SCRATCH = {"optimizer.learning_rate": 1.5e-3, "optimizer.ema": 0.995}
_SIZES = {
    "cpu": Size("demo", {"data.width": 64}, {}, 400, 100, {0.125: 0.5, 0.25: 0.58}),  # 8 tiles
    "gpu": Size("study", {}, _SMALL_CROPS | _FROM_SCRATCH, 2500, 300, {0.125: 0.5, 0.25: 0.635}),  # 256 tiles
}


def branches(size: Size, arms: Mapping[str, Changes]) -> Sweep:
    """Returns a sweep in which these arms start from a dense trunk.

    In a DSV arm the predictor learns for a tenth of the steps, in which attention is still dense.
    """
    steps = size.arm_steps
    shared = {
        "steps": steps,
        "optimizer.warmup_steps": steps // 20,
        "optimizer.decay_steps": 0,  # so that any point of a curve can be compared with any other
        "sparsity.density": 0.0,
        "sparsity.dropped_keys": "pooled",
        "sparsity.switch_step": steps // 10 + 1,
        "validation.every": steps // 5,
        "validation.sample_every": steps,
        **size.changes,
    }
    trunk = {
        "steps": size.trunk_steps,
        "optimizer.warmup_steps": size.trunk_steps // 20,
        "validation.every": size.trunk_steps // 10,
        "validation.sample_every": 0,
        **DENSE,
        **size.trunk_changes,
    }
    return Sweep(config=size.config, arms=arms, seeds=(1, 2), shared=shared, trunk=trunk)
