"""Errors, logging, progress, devices, batching, process groups, atomic writes and an L-BFGS wrapper."""
