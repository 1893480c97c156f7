"""Holds DSV's selection rules, profiler and schedule, and offers the same attention to other models."""

from sparsereel.geometry.token_order import run_centres, token_positions
from sparsereel.sparsity.baselines import OracleRule, PooledRule
from sparsereel.sparsity.calibration import calibrate
from sparsereel.sparsity.config import AttentionConfig, PredictorConfig, SparsityConfig
from sparsereel.sparsity.drop_in import SparseAttention, sparse_attention
from sparsereel.sparsity.layer_pattern import LayerPattern
from sparsereel.sparsity.learned import PaperRule, RotaryRule
from sparsereel.sparsity.rules import AttentionInputs, LowRankRule, SampledAttention, SelectionContext, SelectionRule

__all__ = [
    "AttentionConfig",
    "AttentionInputs",
    "LayerPattern",
    "LowRankRule",
    "OracleRule",
    "PaperRule",
    "PooledRule",
    "PredictorConfig",
    "RotaryRule",
    "SampledAttention",
    "SelectionContext",
    "SelectionRule",
    "SparseAttention",
    "SparsityConfig",
    "calibrate",
    "run_centres",
    "sparse_attention",
    "token_positions",
]
