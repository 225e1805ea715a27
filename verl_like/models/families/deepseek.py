"""DeepSeek-V2 and V3. Moonlight has the architecture of V3."""

from verl_like.models.families.record import Family

DEEPSEEK = Family(("deepseek_v2", "deepseek_v3"), ships_outdated_code=True)
