"""The second half of an update, which turns a judged batch into new weights. `learner.py` is the place to begin."""
