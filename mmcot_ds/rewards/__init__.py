"""Scores samples: this package has the built-in rewards, loads the user's rewards, and calls both kinds."""
