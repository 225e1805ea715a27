"""Qwen2.5-VL and Qwen3-VL."""

from verl_like.models.families.record import Family

QWEN_VL = Family(("qwen2_5_vl", "qwen3_vl"), sees_images=True)
