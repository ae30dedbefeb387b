"""File access: reading, locating and decoding input files, and writing the patched copy."""
