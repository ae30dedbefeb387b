"""One in-memory data set, read from any format and written as a patched copy of its files."""

from .dataset import Dataset, Source, load

__all__ = ["Dataset", "Source", "load"]
