"""`mmcot-ds report`: a run as one self-contained HTML page."""
