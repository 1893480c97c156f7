"""What the packaged ablations share: a dense trunk, from which short arms branch."""

from collections.abc import Mapping
from typing import NamedTuple

from sparsereel.errors import unknown_name
from sparsereel.experiments.sweeps import Changes, Sweep

DENSE = {"attention.kind": "dense"}
DENSITY = 0.25  # of the arms that fix one


class Size(NamedTuple):
    config: str
    changes: Changes
    trunk_steps: int
    arm_steps: int

    @classmethod
    def named(cls, name: str) -> "Size":
        if name not in _SIZES:
            raise unknown_name("size", name, _SIZES)
        return _SIZES[name]

    def window(self, density: float) -> Changes:
        return {"attention.kind": "window", "attention.window_share": _WINDOW_SHARES[self.config][density]}


_SIZES = {
    "cpu": Size("demo", {"data.width": 64}, trunk_steps=400, arm_steps=100),  # 8 tiles
    "gpu": Size("demo_gpu", {"data.height": 128, "data.width": 128}, trunk_steps=2500, arm_steps=700),  # 32 tiles
}
# A window's sides are whole tokens, so these are the shares that give each density on each size's grid.
_WINDOW_SHARES = {"demo": {0.125: 0.5, 0.25: 0.58}, "demo_gpu": {0.125: 0.5, 0.25: 0.62}}


def branches(size: Size, arms: Mapping[str, Changes]) -> Sweep:
    """In a DSV arm the predictor learns for a tenth of the steps, in which attention is still dense."""
    steps = size.arm_steps
    shared = {
        "steps": steps,
        "optimizer.warmup_steps": steps // 20,
        "optimizer.decay_steps": steps,
        "sparsity.density": 0.0,
        "sparsity.budget_rule": "tiles",
        "sparsity.switch_step": steps // 10 + 1,
        "validation.every": steps // 10,
        "validation.sample_every": steps,
        **size.changes,
    }
    trunk = {
        "steps": size.trunk_steps,
        "optimizer.warmup_steps": size.trunk_steps // 20,
        "optimizer.decay_steps": 0,
        "validation.every": size.trunk_steps // 10,
        "validation.sample_every": 0,
        **DENSE,
    }
    return Sweep(config=size.config, arms=arms, seeds=(1, 2), shared=shared, trunk=trunk)
