"""Learn from a few images with complete, correct annotations."""
