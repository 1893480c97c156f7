"""sparsereel sweep --sweep=motion --workdir=runs/motion

Do learned offsets help when things move further in a frame than a window reaches? Every arm has the local convolution.
"""

from sparsereel.experiments.sweeps import Sweep


def get_sweep() -> Sweep:
    arms = {
        "learned_offsets": {"attention.kind": "deformable"},
        "frozen_offsets": {"attention.kind": "deformable", "attention.freeze_offsets": True},
        "swin": {"attention.kind": "swin"},
        "dense": {"attention.kind": "dense"},
    }
    shared = {"attention.convolution": "on"}
    return Sweep(config="motion", arms={name: shared | changes for name, changes in arms.items()}, seeds=(0, 1))  # type: ignore[operator]
