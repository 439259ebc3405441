"""A config as one plain Python file, made from the lines of the graph's nodes.

`parts` and `whole` write down each use of a module or function. `definitions` merges the uses into
one class or function each, and `listing` sets those between the constants and a short script.
"""
