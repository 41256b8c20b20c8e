"""The positioning methods that the service can run."""
