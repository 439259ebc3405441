"""Faster equals of the textbook layers. One stands in only after it has matched the model's own."""
