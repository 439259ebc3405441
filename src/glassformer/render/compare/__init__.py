"""A comparison of runs, for the terminal and as a page."""
