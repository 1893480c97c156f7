"""Holds the base class of training objectives, and the packaged ones."""

from sparsereel.objectives.few_step import FewStep
from sparsereel.objectives.flow import Distillation, FlowMatching

OBJECTIVES: dict[str, type] = {"flow": FlowMatching, "distill": Distillation, "few_step": FewStep}
