"""What every other folder uses: trajectories, randomness, errors, and reading a user's files and code."""
