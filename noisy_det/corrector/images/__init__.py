"""Issues of whole images: duplicates, leaks and outliers."""
