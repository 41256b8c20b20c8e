"""Finds stationary segments and anchor changes in unlabelled data, for any method."""
