"""The CPU engine: steps recorded from the model, and compiled kernels that carry them out.

In reading order: record (model -> steps), quantize, program (steps -> stages), engine (tokens ->
logits). layout is what Python shares with kernels/, native loads those, and threads runs them.
"""
