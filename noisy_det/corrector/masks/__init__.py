"""Error estimation for instance masks."""
