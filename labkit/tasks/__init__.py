"""Ready-made tasks. Nothing is downloaded."""

from labkit.tasks._cartpole import cartpole
from labkit.tasks._digits import digits
from labkit.tasks._ratings import ratings
from labkit.tasks._text import text

__all__ = ["cartpole", "digits", "ratings", "text"]
