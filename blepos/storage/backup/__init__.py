"""Backup and restore of an entire installation as one ZIP archive."""
