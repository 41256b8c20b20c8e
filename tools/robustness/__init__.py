"""Fuzzers and long-running tests."""
