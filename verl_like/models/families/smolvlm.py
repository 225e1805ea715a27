"""SmolVLM, which transformers knows as Idefics3."""

from verl_like.models.families.record import Family

SMOLVLM = Family(("idefics3",), sees_images=True)
