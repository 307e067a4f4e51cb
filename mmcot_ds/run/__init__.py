"""A whole training run: starting or resuming it, the loop of updates, evaluation and stopping. See `loop.py` first."""
