"""sparsereel sweep --sweep=few_step --size=moving --workdir=runs/few_step

How near do four distilled steps come to the teacher's guided sample at 64, beside the teacher's own few steps?
Read `sample_psnr` against `sample_seconds`, which speed.png plots.
"""

from sparsereel.experiments.configs import study
from sparsereel.experiments.sweeps import Changes, Sweep
from sparsereel.experiments.sweeps._branches import DENSE, LORA, UNTUNED_DENSE, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    sized = Size.named(size)
    steps = 6 * sized.arm_steps
    videos = {"validation.prompts": 2 * tuple(study.get_config().validation.prompts)}  # twice, for `seed_spread`
    student = {"objective.kind": "few_step", "data.caption_dropout": 0.0, "optimizer.learning_rate": 2e-4, **videos}
    student |= {"optimizer.decay_steps": steps, "validation.every": steps // 3, "validation.sample_every": 2 * steps}
    sparse = {**student, "sparsity.mean_density": 0.1 if size != "cpu" else 0.5, **sized.after_warm_up(steps)}
    arms: dict[str, Changes] = {f"teacher_{n}": {**UNTUNED_DENSE, "sampler.steps": n, **videos} for n in (64, 12, 4)}
    arms["dense_4"] = {**student, **DENSE, "steps": steps}
    arms["sparse_4"] = sparse
    arms["sparse_lora_4"] = {**sparse, **LORA, "optimizer.learning_rate": 1e-3}
    return branches(sized, arms)
