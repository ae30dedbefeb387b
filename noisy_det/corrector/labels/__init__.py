"""Error estimation for class labels."""
