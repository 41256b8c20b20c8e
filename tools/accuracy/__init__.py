"""Accuracy measurements on recordings and in simulation."""
