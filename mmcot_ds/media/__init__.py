"""The ways in which a model generates images. `Medium` is their interface, and `codes` and `flow` implement it."""
