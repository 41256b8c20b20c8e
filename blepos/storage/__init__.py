"""Persistent storage: configuration, sites, recordings, surveys, models, history and backups."""
