"""sparsereel sweep --sweep=motion --size=gpu --workdir=runs/motion

Do learned offsets help when things move further in a frame than a window reaches? Every arm has the local convolution.
"""

from sparsereel.errors import unknown_name
from sparsereel.experiments.sweeps import Changes, Sweep

_SHORT = {"steps": 100, "optimizer.decay_steps": 100, "optimizer.warmup_steps": 10, "validation.every": 20}
_SIZES: dict[str, Changes] = {
    "cpu": {**_SHORT, "data.batch_size": 1, "model.layers": 2, "model.head_dim": 16},
    "gpu": {},
}


def get_sweep(size: str = "cpu") -> Sweep:
    if size not in _SIZES:
        raise unknown_name("size", size, _SIZES)
    arms: dict[str, Changes] = {
        "dense": {"attention.kind": "dense"},
        "learned_offsets": {"attention.kind": "deformable"},
        "frozen_offsets": {"attention.kind": "deformable", "attention.freeze_offsets": True},
        "swin": {"attention.kind": "swin"},
    }
    return Sweep(config="motion", arms=arms, seeds=(0, 1), shared={"attention.convolution": "on", **_SIZES[size]})
