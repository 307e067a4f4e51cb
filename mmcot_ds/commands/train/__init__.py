"""`mmcot-ds train`: trains, resumes, or shows what a run would do."""
