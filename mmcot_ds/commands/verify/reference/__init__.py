"""The verifier's own implementation of docs/objectives.md: routes, advantages, counts and losses.

It is written from the formulas and imports nothing from the learner, the objectives or the routing, so that a bug in
those is not repeated here. It handles one sample at a time, and knows nothing of micro-batches or ranks.
"""
