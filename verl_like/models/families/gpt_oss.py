"""gpt-oss. models/attention.py handles its sinks, and models/quantized.py its published MXFP4 experts."""

from verl_like.models.families.record import Family

GPT_OSS = Family(("gpt_oss",), native_lacks="attention sinks")
