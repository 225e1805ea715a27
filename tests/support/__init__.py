"""Tiny models, batches and runs for the tests."""
