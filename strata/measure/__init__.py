"""Benchmarks, log-probability dumps, KL and synthetic models."""
