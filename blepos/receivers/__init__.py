"""Receiver types, each with its settings, decoder, traits and diagnostics."""
