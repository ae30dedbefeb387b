"""The files of an audit directory."""
