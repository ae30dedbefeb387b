"""Synthetic annotation noise."""

from .boxes import BoxNoise

__all__ = ["BoxNoise"]
