"""sparsereel sweep --sweep=finish --size=gpu --workdir=runs/finish

Is a LoRA that trained sparse as good, under dense attention, as one that trained dense? Read `dense_validation_loss`.
For clips that are new to the model, give another sweep's trunk in --config.model.init_from, and --config.data.videos.
"""

from sparsereel.experiments.sweeps import Changes, Sweep
from sparsereel.experiments.sweeps._branches import DENSE, LORA, Size, branches


def get_sweep(size: str = "cpu") -> Sweep:
    sized = Size.named(size)
    lora = {**LORA, "optimizer.learning_rate": 1e-3}
    sparse = {**lora, "sparsity.dense_finish": 0.1, **sized.after_warm_up(sized.arm_steps)}
    arms: dict[str, Changes] = {f"error={most}": {**sparse, "sparsity.tolerance": most} for most in (0.03, 0.05)}
    arms["no_finish"] = {**arms["error=0.03"], "sparsity.dense_finish": 0.0}
    return branches(sized, {"dense": {**DENSE, **lora}, **arms})
