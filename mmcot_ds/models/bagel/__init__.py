"""BAGEL, which transformers lacks. It has two experts that meet in attention, and generates images by flow matching.

Only the table in `models/families` imports this folder. `spec.py` is the place to begin.
"""
