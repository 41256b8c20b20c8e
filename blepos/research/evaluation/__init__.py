"""Evaluation of methods on held-out data, all at the same time points."""
