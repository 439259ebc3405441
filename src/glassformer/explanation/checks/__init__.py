"""The independent check of a trace, by the formulas in 64 bits: forward and backward."""
