"""Translates our weights' names and layouts to Wan's, in diffusers' naming and in the original one."""

import re
from collections.abc import Sequence

import numpy as np

from sparsereel.model.config import ModelConfig

type Renames = Sequence[tuple[str, str]]  # applied in order, to a path such as blocks.0.self_attention.query.kernel

_LEAVES = ((r"\.(kernel|scale)$", ".weight"), (r"\.(q|k)(uery|ey)_norm\.", r".norm_\1."), (r"^stem\.", ""))
DIFFUSERS: Renames = (
    *_LEAVES,
    (r"^image_embedding\.norm_in", "condition_embedder.image_embedder.norm1"),
    (r"^image_embedding\.mlp\.up", "condition_embedder.image_embedder.ff.net.0.proj"),
    (r"^image_embedding\.mlp\.down", "condition_embedder.image_embedder.ff.net.2"),
    (r"^image_embedding\.norm_out", "condition_embedder.image_embedder.norm2"),
    (r"^image_embedding\.positions", "condition_embedder.image_embedder.pos_embed"),
    (r"image_attention\.norm_k", "attn2.norm_added_k"),
    (r"image_attention\.(k|v)(ey|alue)", r"attn2.add_\1_proj"),
    (r"^(time|text)_embedding\.up", r"condition_embedder.\1_embedder.linear_1"),
    (r"^(time|text)_embedding\.down", r"condition_embedder.\1_embedder.linear_2"),
    (r"^time_modulation", "condition_embedder.time_proj"),
    (r"head\.out", "proj_out"),
    (r"(head\.)?modulation", "scale_shift_table"),
    (r"self_attention", "attn1"),
    (r"cross_attention", "attn2"),
    (r"cross_norm", "norm2"),
    (r"\.(q|k|v)(uery|ey|alue)\.", r".to_\1."),
    (r"\.out\.", ".to_out.0."),
    (r"feed_forward\.up", "ffn.net.0.proj"),
    (r"feed_forward\.down", "ffn.net.2"),
)
ORIGINAL: Renames = (
    *_LEAVES,
    (r"^image_embedding\.norm_in", "img_emb.proj.0"),
    (r"^image_embedding\.mlp\.up", "img_emb.proj.1"),
    (r"^image_embedding\.mlp\.down", "img_emb.proj.3"),
    (r"^image_embedding\.norm_out", "img_emb.proj.4"),
    (r"^image_embedding\.positions", "img_emb.emb_pos"),
    (r"image_attention\.norm_k", "cross_attn.norm_k_img"),
    (r"image_attention\.(k|v)(ey|alue)", r"cross_attn.\1_img"),
    (r"^time_modulation", "time_projection.1"),
    (r"head\.out", "head.head"),
    (r"(self|cross)_attention", r"\1_attn"),
    (r"cross_norm", "norm3"),
    (r"\.(q|k|v|o)(uery|ey|alue|ut)\.", r".\1."),
    (r"feed_forward", "ffn"),
    (r"\.up\.", ".0."),
    (r"\.down\.", ".2."),
)
_FASTVIDEO: Renames = (
    *DIFFUSERS,
    (r"attn1\.", ""),
    (r"to_out\.0", "to_out"),
    (r"(net\.0\.proj|linear_1)", "fc_in"),
    (r"(net\.2|linear_2)", "fc_out"),
    (r"time_embedder", "time_embedder.mlp"),
    (r"time_proj", "time_modulation.linear"),
    (r"^patch_embedding", "patch_embedding.proj"),
)
NAMINGS = (DIFFUSERS, ORIGINAL, _FASTVIDEO)  # which LoRAs use

_PATCHES = "stem.patch_embedding.kernel"
_TABLES = (".modulation", "image_embedding.positions")  # which Wan stores with a leading axis of 1


def rename(path: str, naming: Renames) -> str:
    """Returns the name under which Wan stores the weight at this dotted path."""
    for pattern, replacement in naming:
        path = re.sub(pattern, replacement, path)
    return path


def stored_shape(path: str, ours: tuple[int, ...], config: ModelConfig) -> tuple[int, ...]:
    """Returns the shape in which Wan stores a weight that has the shape `ours` here."""
    if path == _PATCHES:
        return config.width, config.channels + config.condition_channels, *config.patch
    return (1, *ours) if path.endswith(_TABLES) else ours[::-1]


def to_our_layout(path: str, tensor: np.ndarray) -> np.ndarray:
    """Rearranges a stored tensor into the layout that our model uses."""
    if path == _PATCHES:  # the convolution has channels first, and our patches have them last
        return tensor.transpose(2, 3, 4, 1, 0).reshape(-1, len(tensor))
    return tensor[0] if path.endswith(_TABLES) else tensor.T


def to_stored_layout(path: str, weight: np.ndarray, config: ModelConfig) -> np.ndarray:
    """Rearranges one of our weights into the layout in which Wan stores it."""
    if path == _PATCHES:
        weight = weight.reshape(*config.patch, -1, config.width).transpose(4, 3, 0, 1, 2)
    else:
        weight = weight[None] if path.endswith(_TABLES) else weight.T
    return np.ascontiguousarray(weight)
