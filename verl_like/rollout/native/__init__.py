"""The embedded engine: it keeps the whole batch on the device, and needs only torch and transformers."""

from verl_like.rollout.native.engine import NativeEngine

__all__ = ["NativeEngine"]
