"""Sennit trains language models across many devices."""

from sennit import _dependencies, nn  # noqa: F401 (the first explains a failure to load)
from sennit._core import Error, Evaluation, Refusal, StepResult
from sennit.config import Config, load_config
from sennit.models.shape import Shape
from sennit.scorer import Scorer, Scores
from sennit.trainer import Trainer

__all__ = [
    "Config",
    "Error",
    "Evaluation",
    "Refusal",
    "Scorer",
    "Scores",
    "Shape",
    "StepResult",
    "Trainer",
    "load_config",
    "nn",
]
