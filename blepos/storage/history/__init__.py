"""The location history: each tag's zone visits and path, stored in SQLite."""
