"""Error estimation for bounding boxes."""
