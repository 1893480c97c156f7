import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from sparsereel.errors import InputError
from sparsereel.experiments.command_line import load_config
from sparsereel.model import DiT, load_wan
from tests import FIXTURES

WAN = FIXTURES / "wan"
WEIGHTS = WAN / "transformer" / "diffusion_pytorch_model.safetensors"
CASE = {name: np.moveaxis(x, 1, -1) if x.ndim == 5 else x for name, x in np.load(WAN / "case.npz").items()}


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, nnx.state(first), nnx.state(second))


@jax.jit
def output_and_gradient(model):
    output, pullback = jax.vjp(lambda latents: model(latents, CASE["timesteps"], CASE["text"]), CASE["latents"])
    return output, pullback(CASE["cotangent"].astype(output.dtype))[0]


def test_output_and_gradient_match_diffusers():
    output, gradient = output_and_gradient(load_wan(WAN, dtype=jnp.float32))
    np.testing.assert_allclose(output, CASE["output"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(gradient, CASE["latents_grad"], rtol=0, atol=1e-4)


def test_bfloat16_computes_on_float32_weights():
    model = load_wan(WAN / "transformer", dtype=jnp.bfloat16)
    output, _ = output_and_gradient(model)
    assert output.dtype == jnp.bfloat16 and {leaf.dtype for leaf in jax.tree.leaves(model)} == {np.dtype("float32")}
    assert np.linalg.norm(np.asarray(output, np.float32) - CASE["output"]) < 0.02 * np.linalg.norm(CASE["output"])


def test_shards_with_no_config_load_the_same(tmp_path):
    tensors = load_file(WEIGHTS)
    shard_of = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, tmp_path / shard)
    (tmp_path / f"{WEIGHTS.name}.index.json").write_text(json.dumps({"weight_map": shard_of}))
    sharded, whole = load_wan(tmp_path, dtype=jnp.float32, head_dim=32), load_wan(WAN, dtype=jnp.float32)
    assert sharded.config == whole.config
    assert_same_weights(sharded, whole)


def test_missing_extra_and_misshapen_tensors_are_named(tmp_path):
    tensors = load_file(WEIGHTS) | {"surprise": np.zeros(1), "proj_out.bias": np.zeros(3)}
    del tensors["blocks.1.norm2.bias"]
    save_file(tensors, tmp_path / "wan.safetensors")
    with pytest.raises(
        InputError, match=r"blocks.1.norm2.bias is missing; proj_out.bias is \(3,\).*; surprise is unknown"
    ):
        load_wan(tmp_path / "wan.safetensors", dtype=jnp.float32, head_dim=32)


@pytest.mark.parametrize(
    ("name", "fault"), [("nowhere", "no file or folder .*nowhere"), ("case.npz", "npz cannot be read")]
)
def test_a_path_with_no_weights_is_named(name, fault):
    with pytest.raises(InputError, match=fault):
        load_wan(WAN / name, dtype=jnp.float32)


def test_channel_first_latents_are_refused():
    with pytest.raises(InputError, match=r"latents must be \[batch, frames, height, width, 16\]"):
        load_wan(WAN, dtype=jnp.float32)(np.moveaxis(CASE["latents"], -1, 1), CASE["timesteps"], CASE["text"])


@pytest.mark.parametrize(
    ("name", "weights", "grid"), [("wan_1_3b", 1_418_996_800, (21, 30, 52)), ("wan_14b", 14_288_491_584, (21, 45, 80))]
)
def test_packaged_configs_have_wans_sizes(name, weights, grid):
    config = load_config(name, [])
    model = nnx.eval_shape(lambda: DiT(config.model, rngs=nnx.Rngs(0)))
    assert (sum(leaf.size for leaf in jax.tree.leaves(model)), config.grid) == (weights, grid)
