"""sparsereel sweep --sweep=few_step --size=moving --workdir=runs/few_step

How near do four distilled steps come to the teacher's guided sample at 64, beside the teacher's own few steps?
Read `sample_psnr` against `sample_seconds`, which speed.png plots.
"""

from sparsereel.experiments.configs import study
from sparsereel.experiments.sweeps import Changes, Sweep
from sparsereel.experiments.sweeps._branches import FIRST_ORDER, LORA, UNTUNED_DENSE, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    sized = Size.named(size)
    steps, density = 6 * sized.arm_steps, 0.5 if size == "cpu" else 0.1
    prompts = 2 * tuple(study.get_config().validation.prompts)  # twice, for `seed_spread`
    sized = sized._replace(changes={**sized.changes, "validation.prompts": prompts})
    arms: dict[str, Changes] = {f"teacher_{n}": {**UNTUNED_DENSE, "sampler.steps": n} for n in (64, 12, 4)}
    untuned = {"steps": 0, "predictor.kind": "pooled", "sparsity.density": density, **FIRST_ORDER}
    arms["sparse_teacher_12"] = {**untuned, "sampler.steps": 12}
    arms["student_4"] = {
        "objective.kind": "few_step",
        "data.caption_dropout": 0.0,
        "sparsity.mean_density": density,
        "optimizer.learning_rate": 1e-3,
        "optimizer.decay_steps": steps,
        "validation.every": steps // 3,
        "validation.sample_every": 2 * steps,  # so only after the last step
        **LORA,
        **sized.after_warm_up(steps),
    }
    return branches(sized, arms)
