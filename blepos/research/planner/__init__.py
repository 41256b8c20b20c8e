"""Prediction of the error, and of the best positions for more anchors, from a site file."""
