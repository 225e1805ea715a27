"""Qwen3-VL-MoE."""

from verl_like.models.families.record import Family

QWEN3_VL_MOE = Family(("qwen3_vl_moe",), sees_images=True)
