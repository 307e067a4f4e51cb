"""Rewards: the built-in ones, loading the user's, and calling them."""
