"""Metrics, the profiler, top, doctor and the log."""
