"""Checks of a job, to run before a cluster is spent on it."""
