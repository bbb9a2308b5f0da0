"""Benchmarks, the doctor's checks, float64 references, log-probability dumps and KL."""
