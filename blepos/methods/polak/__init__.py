"""The method of Polak et al. (2021)."""

from blepos.methods.polak import positioner as positioner  # registers itself
