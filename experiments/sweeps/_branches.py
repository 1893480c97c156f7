"""Builds what the packaged ablations share: one dense run, the trunk, from whose weights short arms go on."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sparsereel.errors import unknown_name
from sparsereel.experiments.sweeps import Changes, Sweep

DENSE = {"attention.kind": "dense"}
NO_ATTENTION = {"attention.kind": "swin", "attention.swin_window": (1, 1, 1)}  # a token reads itself alone
UNCAPPED = {"sparsity.cap_density": 1.0}
FIRST_ORDER = {"sparsity.dropped_keys": "first_order"}
IGNORING = {"sparsity.dropped_keys": "ignored"}
LORA = {"lora.rank": 32}
UNTUNED_DENSE = {**DENSE, "steps": 0}
DENSITY = 0.25  # The arms that fix their density use this one.


class Size(NamedTuple):
    """Holds the config and the step counts of an ablation at one scale, for a CPU or for a GPU."""

    config: str
    changes: Changes
    trunk_phases: Sequence[Changes]
    arm_steps: int
    window_shares: Mapping[float, float]  # For each density, this is the window_share that gives it on this grid.

    @classmethod
    def named(cls, name: str) -> "Size":
        """Returns the size that `--size` names."""
        if name not in _SIZES:
            raise unknown_name("size", name, _SIZES)
        return _SIZES[name]

    def after_warm_up(self, steps: int) -> Changes:
        """Returns the changes for an arm that trains its predictors on the frozen trunk, and then so many steps.

        It treats the trunk as the Wan configs treat a pretrained model, with the first-order term.
        """
        warm_up = self.arm_steps // 5
        return {"predictor.warmup_steps": warm_up, "steps": warm_up + steps, **FIRST_ORDER}

    def window(self, density: float) -> Changes:
        """Returns the changes for window attention that reads this share of the keys."""
        return {"attention.kind": "window", "attention.window_share": self.window_shares[density]}


def _phase(steps: int, frames: int, learning_rate: float) -> Changes:
    """Returns a phase of the GPU size's trunk, whose batches have as many frames in all as one of an arm's clips."""
    data = {"data.frames": frames, "data.batch_size": 32 // frames, "validation.batches": max(frames // 2, 3)}
    return {"steps": steps, **data, "optimizer.learning_rate": learning_rate, "optimizer.ema": 1 - 20 / steps}


# A model learns its scenes far sooner from many short clips, and then their motion from longer ones.
_SHORT_TO_LONG = (_phase(4000, 2, 1e-3), _phase(1000, 8, 5e-4), _phase(500, 32, 2.5e-4))
_SIZES = {
    "cpu": Size("demo", {"data.width": 64}, ({"steps": 400},), 100, {0.125: 0.5, 0.25: 0.58}),  # 8 tiles
    "gpu": Size("study", {"validation.every": 100}, _SHORT_TO_LONG, 300, {0.125: 0.5, 0.25: 0.63}),  # 264 tiles
}
# Every crop gets a pan of its own, of up to a token a frame, so the model cannot learn the camera's moves by heart.
_SIZES["moving"] = _SIZES["gpu"]._replace(changes={**_SIZES["gpu"].changes, "data.zoom": 1.75, "data.pan": 4.0})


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
    trunk = [
        {
            "optimizer.warmup_steps": phase["steps"] // 20,
            "validation.every": phase["steps"] // 10,
            "validation.sample_every": 0,
            **DENSE,
            **phase,
        }
        for phase in size.trunk_phases
    ]
    return Sweep(config=size.config, arms=arms, seeds=(1, 2), shared=shared, trunk=trunk)
