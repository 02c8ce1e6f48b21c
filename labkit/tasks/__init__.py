"""Ready-made tasks. Nothing is downloaded."""

from labkit.tasks._digits import digits

__all__ = ["digits"]
