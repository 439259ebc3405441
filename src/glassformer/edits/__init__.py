"""The model that a user holds is the truth. This finds where it is not what its config describes.

Whatever is worked out from a config alone is a shortcut, which holds for the stock model only. So
a tool asks for a model's `departures`, and then either runs the model's own code or refuses.
"""
