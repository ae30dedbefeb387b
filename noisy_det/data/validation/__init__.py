"""Defects that need no model."""
