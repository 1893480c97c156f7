"""sparsereel sweep --sweep=finish --size=gpu --workdir=runs/finish

Is a LoRA that trained sparse as good, under dense attention, as one that trained dense? Read `dense_validation_loss`.
For clips that are new to the model, give another sweep's trunk in --config.model.init_from, and --config.data.videos.
"""

from sparsereel.experiments.sweeps import Changes, Sweep
from sparsereel.experiments.sweeps._branches import DENSE, LORA, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    sized = Size.named(size)
    lora = {**LORA, "optimizer.learning_rate": 1e-3}
    sparse = {**lora, "sparsity.tolerance": 0.05, **sized.after_warm_up(sized.arm_steps)}
    arms: dict[str, Changes] = {f"finish={share}": {**sparse, "sparsity.dense_finish": share} for share in (0.0, 0.1)}
    return branches(sized, {"dense": {**DENSE, **lora}, **arms})
