"""Training of the radio map model, which estimates coordinates."""
