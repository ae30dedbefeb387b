"""Merge several labellings of the same images, by their estimated reliability and by the images."""
