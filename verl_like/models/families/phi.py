"""Phi-3 and Phi-4. models/rotary.py handles their `longrope`."""

from verl_like.models.families.record import Family

PHI = Family(("phi3",), ships_outdated_code=True)
