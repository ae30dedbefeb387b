"""Evidence from outside the annotations, which finds the errors that annotators make by habit."""
