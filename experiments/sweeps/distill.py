"""sparsereel sweep --sweep=distill --size=gpu --workdir=runs/distill

How near does a sparse model come to its dense teacher's samples: untuned, distilled, and tuned on the clips themselves?
Read `sample_psnr` and `seams`, since the held-out loss is that of the clips, which distillation does not aim at.
"""

from sparsereel.experiments.sweeps import Changes, Sweep
from sparsereel.experiments.sweeps._branches import LORA, UNTUNED_DENSE, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    sized = Size.named(size)
    sparse = {"sparsity.density": 0.05, **LORA, **sized.after_warm_up(sized.arm_steps)}
    arms: dict[str, Changes] = {
        "teacher": UNTUNED_DENSE,
        "untuned": {**sparse, **sized.after_warm_up(0)},
        "distilled": {**sparse, "objective.kind": "distill", "data.caption_dropout": 0.0},
        "tuned": sparse,
    }
    return branches(sized, arms)
