"""Frozen, typed settings under verl's names. Imports no torch."""

from verl_like.config.load import load_config
from verl_like.config.schema import Config

__all__ = ["Config", "load_config"]
