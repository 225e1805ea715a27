"""Unmodified transformers models behind one attention function and our own heads. Internal."""
