"""HyperCLOVA X."""

from verl_like.models.families.record import Family

HYPERCLOVAX = Family(("hyperclovax",), multiplies_logits=True)
