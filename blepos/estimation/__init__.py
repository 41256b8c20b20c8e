"""Estimation mechanisms that the positioning methods and their trainers share. NumPy only."""
