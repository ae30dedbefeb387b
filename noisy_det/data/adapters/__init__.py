"""Other libraries' data sets: one module a library. None is imported unless the user has passed one of its objects."""
