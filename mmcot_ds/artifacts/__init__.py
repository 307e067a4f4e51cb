"""What a run leaves behind: its directory, checkpoints, rollouts, metrics and exports."""
