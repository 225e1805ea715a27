"""Triton kernels. Import them only on a GPU: Triton may be missing elsewhere."""
