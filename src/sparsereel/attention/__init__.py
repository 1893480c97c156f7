"""Defines the kinds of self-attention that a layer can have, and the base classes for a kind of your own."""

from sparsereel.attention.deformable import Deformable
from sparsereel.attention.dense import Dense
from sparsereel.attention.dsv import DSV
from sparsereel.attention.kind import AttentionKind, LayerContext
from sparsereel.attention.listed import ListedAttention
from sparsereel.attention.matched import Matched
from sparsereel.attention.swin import Swin
from sparsereel.attention.true_offsets import TrueOffsets
from sparsereel.attention.window import Window
from sparsereel.parallel.costs import Cost, Workload

__all__ = [
    "DSV",
    "AttentionKind",
    "Cost",
    "Deformable",
    "Dense",
    "LayerContext",
    "ListedAttention",
    "Matched",
    "Swin",
    "TrueOffsets",
    "Window",
    "Workload",
]
