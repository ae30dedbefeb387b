"""Send suspect images to an annotation tool, and read its export as decisions."""
