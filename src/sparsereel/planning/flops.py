"""The arithmetic that a training step needs."""

from sparsereel.model import ModelConfig


def training_flops(model: ModelConfig, tokens: int, density: float, *, frozen: bool = False) -> float:
    """Model FLOPs per sample, forward and backward, with self-attention at this mean density.

    Recomputation, selection and predictor training are not counted: they are overhead, not the model.
    Nor are LoRA's adapters, whose `frozen` matrices need no gradients.
    """
    width, text = model.width, model.text_length
    projections = tokens * (6 * width**2 + 2 * width * model.ffn_dim) + text * 2 * width**2
    attention = 2 * tokens * (density * tokens + text) * width
    ends = 2 * tokens * model.patch_values * width + text * (model.text_dim + width) * width
    return (4 if frozen else 6) * (model.layers * projections + ends) + 6 * model.layers * attention
