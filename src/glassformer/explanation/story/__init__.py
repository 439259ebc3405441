"""A trace in words, in each language."""
