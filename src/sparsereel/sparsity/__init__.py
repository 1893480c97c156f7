"""DSV: which keys each layer attends to, and when."""

from sparsereel.sparsity.config import AttentionConfig, PredictorConfig, SparsityConfig

__all__ = ["AttentionConfig", "PredictorConfig", "SparsityConfig"]
