"""The web UI's History tab."""
