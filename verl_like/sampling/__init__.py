"""Prompts in, scored groups out: generation, scoring and filtering."""
