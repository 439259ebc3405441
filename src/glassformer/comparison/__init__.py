"""What finished runs have left in their folders, and what may be concluded from it."""
