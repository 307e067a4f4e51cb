"""Times fixed workloads on random weights of real shapes, each side in processes of its own."""
