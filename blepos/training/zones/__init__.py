"""Training of the zone model, which estimates zones without coordinates."""
