"""sparsereel train --config=examples/distribution_matching.py --config.model.init_from=runs/smoke --workdir=runs/dmd

Adds distribution matching (DMD2, arXiv 2405.14867) to few-step distillation. A critic, which is a second LoRA, learns
to denoise the student's videos. Where it and the guided teacher disagree, the student is pushed towards the teacher.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from sparsereel.experiments.configs import smoke
from sparsereel.training import FewStep, ModelInputs, Noise, Review, TrainedModel


@dataclasses.dataclass(frozen=True)
class DistributionMatching(FewStep):
    regression_weight: float = 0.3
    critic_steps: int = 5
    critic_learning_rate: float = 1e-4

    @property
    def teacher_passes(self) -> int:
        return super().teacher_passes + 2

    def review(
        self, prediction: jax.Array, inputs: ModelInputs, target: Any, noise: Noise, model: TrainedModel
    ) -> Review:
        review = super().review(prediction, inputs, target, noise, model)
        clean = estimate(inputs.tokens, inputs.timesteps, prediction)
        (noisy, _), *examples = (self.noised(inputs, clean, noise, draw) for draw in range(1 + self.critic_steps))
        real = estimate(noisy.tokens, noisy.timesteps, model.predict_as_teacher(noisy, guidance=self.guidance))
        fake = estimate(noisy.tokens, noisy.timesteps, model.predict_as_critic(noisy))
        push = (fake - real) / jnp.abs(clean - real).mean(axis=(1, 2), keepdims=True)
        target = review.target, inputs.tokens, inputs.timesteps, clean - push
        return review._replace(target=target, metrics={"push": jnp.abs(push).mean()}, for_critic=examples)

    def loss(self, prediction: jax.Array, target: Any, noise: Noise, heads: Any) -> jax.Array:
        regression, tokens, timesteps, pushed = target
        matching = jnp.square(estimate(tokens, timesteps, prediction) - pushed).mean() / 2
        return matching + self.regression_weight * super().loss(prediction, regression, noise, heads)

    def noised(self, inputs: ModelInputs, clean: jax.Array, noise: Noise, draw: int) -> tuple[ModelInputs, jax.Array]:
        """Returns the student's videos at random noise levels, and the velocity that leads away from them."""

        def of_sample(seed: jax.Array, clean: jax.Array) -> tuple[jax.Array, ...]:
            for_level, for_noise = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(seed), 2 + draw))
            level = jnp.asarray(self.grid.levels)[jax.random.randint(for_level, (), 1, self.grid.count)]
            velocity = jax.random.normal(for_noise, clean.shape) - clean
            return clean + level * velocity, 1000 * level, velocity

        tokens, timesteps, velocity = jax.vmap(of_sample)(noise.seeds, clean)
        return ModelInputs(tokens, timesteps, inputs.conditions), velocity


def estimate(tokens: jax.Array, timesteps: jax.Array, prediction: jax.Array) -> jax.Array:
    """Returns the clean video that a velocity points to. Any features after the velocity are left out."""
    return tokens - timesteps[:, None, None] / 1000 * prediction[..., : tokens.shape[-1]]


def get_config() -> ConfigDict:
    config = smoke.get_config()
    config.lora.rank = 4
    config.objective.update(kind=f"{__name__}:DistributionMatching", steps=4)
    return config
