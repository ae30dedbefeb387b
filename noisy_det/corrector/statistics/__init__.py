"""Estimators that all error types share."""
