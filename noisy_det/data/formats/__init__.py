"""One module a file format. Each finds its files, reads them, and patches them."""
