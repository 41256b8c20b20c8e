"""Exports a survey or a recording to another format."""
