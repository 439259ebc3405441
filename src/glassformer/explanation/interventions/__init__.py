"""Replace values in a model and measure what follows: ablations, patching and maps of heads."""
