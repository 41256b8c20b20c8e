"""Scripts that reproduce the figures in the docs, and that maintain generated files."""
