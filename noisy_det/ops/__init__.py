"""Precise RoI pooling."""

from .prroi import PrRoIPool, multi_level_prroi_pool, prroi_pool

__all__ = ["PrRoIPool", "multi_level_prroi_pool", "prroi_pool"]
