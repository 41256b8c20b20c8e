"""The web UI and its server. `service` serves the daemon, and `replay` serves a recording."""
