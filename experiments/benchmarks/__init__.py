"""Benchmarks. Each compares its arms within one process, on one device."""
