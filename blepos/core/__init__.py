"""The pipeline from reports to positions. It does no I/O, and takes time from its inputs."""
