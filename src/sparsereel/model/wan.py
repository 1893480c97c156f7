"""Loads a Wan text-to-video transformer that diffusers saved."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import safetensors
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels.shapes import Array
from sparsereel.errors import InputError
from sparsereel.files import read_json
from sparsereel.model.config import ModelConfig
from sparsereel.model.dit import DiT

# From our parameter paths to diffusers' tensor names, applied in order.
_RENAMES = (
    (r"stem\.patch_embedding", "patch_embedding"),
    (r"stem\.(time|text)_embedding\.up", r"condition_embedder.\1_embedder.linear_1"),
    (r"stem\.(time|text)_embedding\.down", r"condition_embedder.\1_embedder.linear_2"),
    (r"stem\.time_modulation", "condition_embedder.time_proj"),
    (r"head\.out", "proj_out"),
    (r"(head\.)?modulation", "scale_shift_table"),
    (r"self_attention", "attn1"),
    (r"cross_attention", "attn2"),
    (r"cross_norm", "norm2"),
    (r"\.(q|k)(uery|ey)_norm\.", r".norm_\1."),
    (r"\.(q|k|v)(uery|ey|alue)\.", r".to_\1."),
    (r"\.out\.", ".to_out.0."),
    (r"feed_forward\.up", "ffn.net.0.proj"),
    (r"feed_forward\.down", "ffn.net.2"),
    (r"\.(kernel|scale)$", ".weight"),
)


def load_wan(path: str | Path, *, dtype: DTypeLike, head_dim: int = 128) -> DiT:
    """Loads a diffusers pipeline folder, its `transformer` folder, or one safetensors file in diffusers' naming.

    `dtype`, bfloat16 or float32, is that of the computation: the weights are held in float32.
    `head_dim` serves files that have no config beside them.
    """
    files, settings = _find_files(Path(path).expanduser())
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(_open(file)) for file in files]
        tensors = {name: reader for reader in readers for name in reader.keys()}  # noqa: SIM118
        shapes = {name: tuple(reader.get_slice(name).get_shape()) for name, reader in tensors.items()}
        config = _infer_config(
            path, shapes, settings.get("attention_head_dim", head_dim), settings.get("eps", 1e-6), dtype
        )
        graph, state = nnx.split(nnx.eval_shape(lambda: DiT(config, rngs=nnx.Rngs(0))))
        parameters = {_diffusers_name(key): parameter for key, parameter in nnx.to_flat_state(state)}
        _check_tensors(path, shapes, {name: _stored_shape(name, p.shape, config) for name, p in parameters.items()})
        for name, parameter in parameters.items():
            parameter.set_value(_to_our_layout(name, tensors[name].get_tensor(name)).astype(jnp.float32))
    return nnx.merge(graph, state)


def _find_files(path: Path) -> tuple[list[Path], dict[str, Any]]:
    if (path / "transformer_2").is_dir():
        raise InputError(f"{path} holds two experts: name its transformer or transformer_2 folder")
    if (path / "transformer").is_dir():
        path /= "transformer"
    index = path / "diffusion_pytorch_model.safetensors.index.json"
    if index.is_file():
        files = [path / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    else:
        files = [path / "diffusion_pytorch_model.safetensors" if path.is_dir() else path]
    config = files[0].with_name("config.json")
    return files, read_json(config) if config.is_file() else {}


def _open(file: Path) -> Any:
    try:
        return safetensors.safe_open(file, framework="flax")
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{file} cannot be read as safetensors: {error}") from error


def _infer_config(
    path: str | Path, shapes: Mapping[str, tuple[int, ...]], head_dim: int, eps: float, dtype: DTypeLike
) -> ModelConfig:
    try:
        width, channels, frames, rows, columns = shapes["patch_embedding.weight"]
        ffn_dim = shapes["blocks.0.ffn.net.0.proj.weight"][0]
        freq_dim, text_dim = (shapes[f"condition_embedder.{of}_embedder.linear_1.weight"][1] for of in ("time", "text"))
    except KeyError as error:
        raise InputError(f"{path} is not a Wan transformer in diffusers' naming: it lacks {error.args[0]}") from error
    if width % head_dim:
        raise InputError(f"head_dim={head_dim} does not divide the width of {path}, {width}")
    return ModelConfig(
        layers=1 + max(int(name.split(".")[1]) for name in shapes if name.startswith("blocks.")),
        heads=width // head_dim,
        head_dim=head_dim,
        ffn_dim=ffn_dim,
        channels=channels,
        patch=(frames, rows, columns),
        latent_stride=(4, 16, 16) if channels == 48 else (4, 8, 8),
        text_dim=text_dim,
        text_length=512,
        vocabulary=0,
        freq_dim=freq_dim,
        eps=eps,
        dtype=jnp.dtype(dtype).name,
    )


def _diffusers_name(key: tuple[Any, ...]) -> str:
    name = ".".join(map(str, key))
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _stored_shape(name: str, ours: tuple[int, ...], config: ModelConfig) -> tuple[int, ...]:
    if name == "patch_embedding.weight":
        return config.width, config.channels, *config.patch
    return (1, *ours) if name.endswith("scale_shift_table") else ours[::-1]


def _to_our_layout(name: str, tensor: Array) -> Array:
    if name == "patch_embedding.weight":  # the convolution has channels first, and our patches have them last
        return tensor.transpose(2, 3, 4, 1, 0).reshape(-1, len(tensor))
    return tensor[0] if name.endswith("scale_shift_table") else tensor.T


def _check_tensors(
    path: str | Path, found: Mapping[str, tuple[int, ...]], wanted: Mapping[str, tuple[int, ...]]
) -> None:
    faults = [f"{name} is missing" for name in wanted if name not in found]
    faults += [f"{name} is unknown" for name in found if name not in wanted and ".norm_added_q." not in name]
    faults += [
        f"{name} is {found[name]}, not {shape}" for name, shape in wanted.items() if found.get(name, shape) != shape
    ]
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise InputError(f"{path} is not a Wan text-to-video transformer: {'; '.join(faults[:5])}{more}")
