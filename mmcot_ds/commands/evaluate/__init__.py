"""`mmcot-ds eval` measures a student and its teacher on held-out data."""
