"""The default method for coordinates: a forest selects a patch of a radio map to search."""

from blepos.methods.radio_map import positioner as positioner  # registers itself
