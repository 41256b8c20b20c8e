"""Generators and packaging checks."""
