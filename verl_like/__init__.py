"""Reinforcement learning for language models on Ray, FSDP2 and vLLM.

Commands, settings, stored formats and the names listed in docs/architecture.md under "Public interface" are stable.
Every other name in this package is internal.
"""

__version__ = "0.1.0"
