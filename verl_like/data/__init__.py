"""Prompt files, tokenisation and the order of rows. Internal."""
