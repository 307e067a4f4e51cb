"""The ways in which a model can generate images, and how its responses are laid out as token sequences."""
