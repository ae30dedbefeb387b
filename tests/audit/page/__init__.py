"""The review page, in a browser. This is a package so that its tests share one browser."""
