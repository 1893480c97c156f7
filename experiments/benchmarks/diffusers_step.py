"""Times a step of diffusers' Wan transformer for `bench step`, under the Python that has torch.

It reads the case as JSON from its argument, and prints the figures as a line of JSON.
"""

import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import diffusers
import peft
import torch
from diffusers.training_utils import cast_training_params

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ADAPTED = ["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]  # the layers that our LoRA adapts


def median_seconds(step: Callable[[], torch.Tensor], repeats: int) -> float:
    """Returns the median time of a step, after one that compiles it."""
    seconds = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        step().sum().item()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def build(case: dict[str, Any], *, training: bool) -> Any:
    """Returns a random model, held as in the usual recipes: what trains in float32, and the rest as it computes."""
    with torch.device(DEVICE):
        model = diffusers.WanTransformer3DModel.from_config(case["transformer"])
    if case["lora_rank"] or not training:
        model.requires_grad_(False).to(getattr(torch, case["dtype"]))
    if case["lora_rank"] and training:
        model.add_adapter(peft.LoraConfig(r=case["lora_rank"], lora_alpha=case["lora_rank"], target_modules=ADAPTED))
        cast_training_params(model, torch.float32)
    if case["checkpointed"] and training:
        model.enable_gradient_checkpointing()
    if case["density"]:  # Only these arms need sparsereel in this Python.
        importlib.import_module("sparsereel.torch").sparsify(model, density=case["density"])
    if case["compiled"]:
        model.compile_repeated_blocks()
    return model.train(training)


def random_inputs(case: dict[str, Any], samples: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    options = {"device": DEVICE, "dtype": getattr(torch, case["dtype"])}
    latents = torch.randn(samples, case["transformer"]["in_channels"], *case["latent_size"], **options)
    text = torch.randn(samples, case["text_length"], case["transformer"]["text_dim"], **options)
    return latents, torch.full((samples,), 500.0, device=DEVICE), text


def time_training(case: dict[str, Any]) -> float:
    model = build(case, training=True)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=DEVICE == "cuda")
    clean, timesteps, text = random_inputs(case, case["batch_size"])

    def step() -> torch.Tensor:
        noise = torch.randn_like(clean)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=case["dtype"] == "bfloat16"):
            prediction = model((clean + noise) / 2, timesteps, text).sample
        loss = torch.nn.functional.mse_loss(prediction.float(), (noise - clean).float())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return median_seconds(step, case["repeats"])


def time_sampling(case: dict[str, Any]) -> float:
    """Times the transformer's calls in one step of `WanPipeline`, which makes one for each branch of guidance."""
    model, inputs = build(case, training=False), random_inputs(case, 1)
    with torch.no_grad():
        return median_seconds(lambda: sum(model(*inputs).sample for _ in range(case["branches"])), case["repeats"])


def main(case: dict[str, Any]) -> None:
    figures: dict[str, Any] = {}
    for work, key, measure in (
        ("training", "step_seconds", time_training),
        ("sampling", "sampling_seconds", time_sampling),
    ):
        if work in case["work"]:
            try:
                figures[key] = measure(case)
            except torch.OutOfMemoryError:
                figures["out_of_memory"] = work
                continue
            if DEVICE == "cuda" and "out_of_memory" not in figures:
                figures["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
                if case["density"]:
                    figures["peak_gb"] += sys.modules["jax"].devices()[0].memory_stats()["peak_bytes_in_use"] / 1e9
    print(json.dumps({"backend": f"torch {torch.__version__} on {DEVICE}", **figures}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
