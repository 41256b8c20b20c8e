"""Readers for text tables: header detection, row readers and cell parsers."""
