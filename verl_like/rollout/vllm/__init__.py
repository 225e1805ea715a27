"""vLLM as an engine. Only this folder imports it. Internal."""
