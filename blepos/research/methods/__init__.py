"""Positioning methods, from blepos and the literature, behind the interface in `base`."""
