"""The first half of an update, which turns prompts into a judged batch of trajectories."""
