"""The service components that record the location history, and delete tags' data."""
