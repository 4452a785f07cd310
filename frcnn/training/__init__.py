"""Trains the same model that is exported."""

from frcnn.training.loop import Recipe, train
from frcnn.training.losses import Losses, Truth
from frcnn.training.start import start_model

__all__ = ["Losses", "Recipe", "Truth", "start_model", "train"]
