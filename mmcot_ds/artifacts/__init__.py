"""This package writes and reads what a run stores: its folder, checkpoints, rollouts, metrics and exports."""
