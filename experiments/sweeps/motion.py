"""sparsereel sweep --sweep=motion --workdir=runs/motion

Do offsets help when things move further in a frame than a window reaches, and can they be learned? Frozen and true
offsets mark the two ends. Every arm has the local convolution.
"""

from sparsereel.errors import unknown_name
from sparsereel.experiments.sweeps import Changes, Sweep

# The true offsets are read from the caption, so no arm trains without one.
_SHARED: Changes = {"attention.convolution": "on", "data.caption_dropout": 0.0}
_SIZES: dict[str, Changes] = {
    "cpu": {
        "steps": 400,
        "data.frames": 4,
        "data.batch_size": 1,
        "model.layers": 2,
        "model.heads": 1,
        "model.head_dim": 32,
        "model.ffn_dim": 64,
        "model.dtype": "float32",
        "optimizer.learning_rate": 1e-2,
        "optimizer.warmup_steps": 20,
        "optimizer.decay_steps": 400,
        "optimizer.ema": 0.0,
        "validation.every": 200,
        "validation.batches": 32,
        "validation.sample_every": 0,
    },
    "gpu": {"sampler.guidance": 1.0},
}


def get_sweep(size: str = "cpu") -> Sweep:
    if size not in _SIZES:
        raise unknown_name("size", size, _SIZES)
    arms: dict[str, Changes] = {
        "dense": {"attention.kind": "dense"},
        "frozen_offsets": {"attention.kind": "deformable", "attention.freeze_offsets": True},
        "true_offsets": {"attention.kind": "sparsereel.attention:TrueOffsets"},
        "matched_offsets": {"attention.kind": "matched"},
        "learned_offsets": {"attention.kind": "deformable"},
        "swin": {"attention.kind": "swin"},
    }
    return Sweep(config="motion", arms=arms, seeds=(0, 1), shared={**_SHARED, **_SIZES[size]})
