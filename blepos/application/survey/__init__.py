"""Survey planning and recording, for the web UI and `blepos survey`."""
