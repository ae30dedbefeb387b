"""Model outputs: estimates, predictions, image issues and validation scores."""
