"""Surveys: reading them for training, and the directory in which one is recorded."""
