"""sparsereel sweep --sweep=distill --size=gpu --workdir=runs/distill

How near does a sparse model come to its dense teacher's samples: untuned, distilled, and tuned on the clips themselves?
Read `sample_psnr` and `seams`, since the held-out loss is that of the clips, which distillation does not aim at.
"""

from sparsereel.experiments.sweeps import Changes, Sweep
from sparsereel.experiments.sweeps._branches import LORA, UNTUNED_DENSE, Size, branches

# This is the objective of the wan_distill config.
_RECIPE = {"objective": {"kind": "distill", "logit_mean": 0.4, "logit_std": 1.6}, "data.caption_dropout": 0.3}


def get_sweep(size: str = "cpu") -> Sweep:
    sized = Size.named(size)
    sparse = {"sparsity.mean_density": 0.05, **LORA, "optimizer.learning_rate": 1e-3}
    sparse |= sized.after_warm_up(2 * sized.arm_steps)
    arms: dict[str, Changes] = {
        "teacher": UNTUNED_DENSE,
        "untuned": {**sparse, **sized.after_warm_up(0)},
        "distilled": {**sparse, **_RECIPE},
        "tuned": sparse,
    }
    return branches(sized, arms)
