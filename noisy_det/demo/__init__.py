"""The demo and the tutorial's data, on generated scenes that need no download."""
