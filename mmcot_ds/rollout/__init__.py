"""Sampling on gathered weights. Nothing here takes part in a collective."""
