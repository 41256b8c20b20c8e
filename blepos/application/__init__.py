"""The use cases that the web UI, the commands and the service share."""
