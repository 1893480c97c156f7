"""Works out which Wan transformer a checkpoint holds, from its config or its tensors, and refuses other variants."""

import re
from collections.abc import Mapping
from typing import Any

from sparsereel.errors import InputError
from sparsereel.model.config import ModelConfig
from sparsereel.model.wan.names import Renames, rename

type Shapes = Mapping[str, tuple[int, ...]]

# The keys of `model` that a checkpoint determines.
FIXED_KEYS = ["layers", "heads", "head_dim", "ffn_dim", "freq_dim", "eps"]
FIXED_KEYS += ["channels", "condition_channels", "patch", "latent_stride", "text_dim", "vocabulary"]
FIXED_KEYS += ["image_dim", "image_positions"]
TEXT_LENGTH = 512

_VARIANT_TENSORS = {
    r"vace_": "a VACE model",
    r"control_adapter|ref_conv": "a Wan-Fun control model",
    r"lora_(A|B|up|down)|lokr_w|hada_w": "a LoRA, without the model that it adapts",
    r"to_gate_compress": "a FastWan model, tuned for another sparse attention",
    r"proj_l\.": "a TurboWan model, tuned for another sparse attention",
}


def from_diffusers_config(source: str, settings: Mapping[str, Any]) -> ModelConfig:
    """Returns the model that a diffusers config.json describes. `source` names the checkpoint in errors."""
    kind = settings.get("_class_name", "WanTransformer3DModel")
    if kind != "WanTransformer3DModel":
        raise _unsupported(source, f"a {kind}")
    try:
        return _model(
            source,
            channels=settings["in_channels"],
            outputs=settings["out_channels"] or settings["in_channels"],
            layers=settings["num_layers"],
            heads=settings["num_attention_heads"],
            head_dim=settings["attention_head_dim"],
            patch=tuple(settings["patch_size"]),
            image_dim=settings.get("image_dim") or 0,
            image_positions=settings.get("pos_embed_seq_len") or 0,
            **{name: settings[name] for name in ("ffn_dim", "text_dim", "freq_dim", "eps")},
        )
    except KeyError as error:
        raise InputError(f"the transformer's config.json in {source} lacks {error.args[0]}") from error


def to_diffusers_config(model: ModelConfig) -> dict[str, Any]:
    """Returns the contents of the config.json with which diffusers builds this model."""
    return {
        "_class_name": "WanTransformer3DModel",
        "num_layers": model.layers,
        "num_attention_heads": model.heads,
        "attention_head_dim": model.head_dim,
        "in_channels": model.channels + model.condition_channels,
        "out_channels": model.channels,
        "patch_size": model.patch,
        **{name: getattr(model, name) for name in ("ffn_dim", "text_dim", "freq_dim", "eps")},
        **({"image_dim": model.image_dim, "added_kv_proj_dim": model.width} if model.image_dim else {}),
        **({"pos_embed_seq_len": model.image_positions} if model.image_positions else {}),
        "cross_attn_norm": True,
        "qk_norm": "rms_norm_across_heads",
        "rope_max_seq_len": 1024,
    }


def from_shapes(
    source: str, shapes: Shapes, naming: Renames, settings: Mapping[str, Any], head_dim: int
) -> ModelConfig:
    """Returns the model that has tensors of these shapes.

    `settings` is the config.json in Wan's original format, or is empty. `head_dim` is used if it gives no head count.
    """

    def shape(path: str, axes: int) -> tuple[int, ...]:
        name = rename(path, naming)
        found = shapes.get(name, ())
        if len(found) != axes:
            fault = f"{name} is {found}" if name in shapes else f"{name} is missing"
            raise InputError(f"{source} is not a Wan transformer: {fault}")
        return found

    def size_if_present(path: str, axes: int, axis: int) -> int:
        return shape(path, axes)[axis] if rename(path, naming) in shapes else 0

    width, channels, frames, rows, columns = shape("stem.patch_embedding.kernel", 5)
    head_dim = width // settings["num_heads"] if "num_heads" in settings else head_dim
    if head_dim < 1 or width % head_dim:
        raise InputError(f"{source} has no config, and a head_dim of {head_dim} does not divide its width, {width}")
    blocks = [int(match[1]) for name in shapes if (match := re.match(r"blocks\.(\d{1,3})\.", name))]
    return _model(
        source,
        channels=channels,
        outputs=shape("head.out.kernel", 2)[0] // (frames * rows * columns),
        ffn_dim=shape("blocks.0.feed_forward.up.kernel", 2)[0],
        layers=settings.get("num_layers", 1 + max(blocks)),
        heads=width // head_dim,
        head_dim=head_dim,
        patch=(frames, rows, columns),
        text_dim=shape("stem.text_embedding.up.kernel", 2)[1],
        freq_dim=shape("stem.time_embedding.up.kernel", 2)[1],
        image_dim=size_if_present("stem.image_embedding.mlp.up.kernel", 2, axis=1),
        image_positions=size_if_present("stem.image_embedding.positions", 3, axis=1),
        eps=settings.get("eps", 1e-6),
    )


def refuse_variant_tensors(source: str, shapes: Shapes) -> None:
    """Raises if a tensor's name shows an unsupported variant, such as VACE."""
    for pattern, variant in _VARIANT_TENSORS.items():
        if name := next((name for name in shapes if re.search(pattern, name)), None):
            raise _unsupported(source, f"{variant} (it has {name})")


def _model(source: str, *, channels: int, outputs: int, **sizes: Any) -> ModelConfig:
    if channels < outputs:
        raise InputError(f"{source} is not a Wan transformer: it takes {channels} channels, and gives {outputs}")
    if sizes["image_dim"] and channels == outputs:
        raise _unsupported(source, "an image-to-video model with no channels for the image")
    stride = {3: (1, 1, 1), 48: (4, 16, 16)}.get(outputs, (4, 8, 8))  # pixels, Wan 2.2's VAE and Wan 2.1's
    if stride != (1, 1, 1) and channels - outputs not in (0, stride[0] + outputs):  # an image and its mask
        raise _unsupported(source, f"a control model or another variant, with {channels} input channels")
    sizes |= {"channels": outputs, "condition_channels": channels - outputs}
    return ModelConfig(latent_stride=stride, text_length=TEXT_LENGTH, vocabulary=0, **sizes)


def _unsupported(source: str, what: str) -> InputError:
    return InputError(f"{source} is {what}, which is not supported: use one of Wan's own transformers")
