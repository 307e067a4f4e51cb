"""The determinism verifier: one update under many modes, each compared with one plain process."""
