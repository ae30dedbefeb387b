"""The two cross-fitted networks, and the features that they give each box. Their results are cached."""
