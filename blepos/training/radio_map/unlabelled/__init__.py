"""Refines a radio map with unlabelled data, in which the tags' positions are unknown."""
