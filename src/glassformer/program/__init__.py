"""A config as one plain Python file, made from the lines of the graph's nodes.

`parts`, `blocks` and `whole` write down each use of a class or function. `definitions` merges the
uses into one definition each, and `listing` sets those between the constants and a short script.
"""
