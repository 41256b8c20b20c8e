"""Edits made from the web UI to TOML files, floor plans and models, with version history."""
