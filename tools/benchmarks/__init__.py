"""Performance benchmarks. `run` calls the function `benchmark_<PART>` for each selected part."""
