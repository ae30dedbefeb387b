"""XML, JSON and CSV that can be edited and written again with all else as it was typed."""
