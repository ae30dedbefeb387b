"""An audit in a notebook: selecting, drawing and deciding the rows of `Audit.to_pandas`."""
