"""Score the user's own model on the given and on the corrected labels."""
