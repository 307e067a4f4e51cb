"""`mmcot-ds demo`: a tiny model learns to think by drawing, through the real trainer."""
