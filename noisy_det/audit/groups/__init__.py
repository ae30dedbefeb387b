"""Error rates by annotator, or by any other field of a data set."""
