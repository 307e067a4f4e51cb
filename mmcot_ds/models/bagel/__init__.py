"""BAGEL: two experts that meet in attention, and images drawn by flow matching. transformers has no such model."""
