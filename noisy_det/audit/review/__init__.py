"""Reviewers' decisions, and their effect on the findings."""
