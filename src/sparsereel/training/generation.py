"""From a prompt to frames, with the attention that training ended on."""

from pathlib import Path

import jax
import numpy as np

from pallas_kernels.shapes import Int
from sparsereel.data.words import encode_words, warn_if_cut
from sparsereel.diffusion.sampler import sample_euler
from sparsereel.errors import InputError
from sparsereel.geometry.token_order import from_tokens
from sparsereel.training.config import RunConfig
from sparsereel.training.fit import claim_memory
from sparsereel.training.network import Network, Parameters
from sparsereel.training.replanning import planned_for_sampling
from sparsereel.training.workdir import Workdir


def sample(
    workdir: str | Path, prompt: str, *, seed: int | None = None, config: RunConfig | None = None
) -> Int[np.ndarray, "T Y X 3"]:
    """uint8 frames from a run's newest checkpoint. `config` may change the sampler, shift, attention, mesh or offload.

    `seed` chooses the noise, and is the config's by default.
    """
    if seed is not None and not 0 <= seed < 2**32:
        raise InputError(f"the seed must lie in [0, 2^32), not {seed}")
    run = Workdir(workdir)
    network = Network(config or run.read_config_for_inference(), training=False)
    claim_memory(network, training=False)
    return generate(network, run.read_parameters(network), prompt, network.config.seed if seed is None else seed)


def generate(network: Network, parameters: Parameters, prompt: str, seed: int) -> Int[np.ndarray, "T Y X 3"]:
    config, model = network.config, network.config.model
    warn_if_cut([prompt], model.text_length)
    text, empty_text = (encode_words(words, model.text_length, model.vocabulary) for words in (prompt, ""))
    noise = jax.random.normal(jax.random.key(seed), (1, network.tokens, model.patch_values))
    velocity = network.velocity(planned_for_sampling(network, parameters, noise, text))
    tokens = np.asarray(sample_euler(velocity, noise, text, empty_text, config.sampler, config.flow.shift))
    pixels = from_tokens(tokens, config.grid, model.patch)[0]  # type: ignore[arg-type]
    return np.rint((np.clip(pixels, -1, 1) + 1) * 127.5).astype(np.uint8)
