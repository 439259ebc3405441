"""Follow real numbers through a model. The records and the story need no torch."""
