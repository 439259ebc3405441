"""Families that are costed but not run."""
