"""Mask encodings and contour tracing."""
