"""The engine that samples responses on gathered weights. Nothing in this folder takes part in a collective."""
