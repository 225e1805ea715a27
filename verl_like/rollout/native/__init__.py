"""The embedded engine: a paged cache and a decoder that keeps the whole batch on the device. Internal."""
