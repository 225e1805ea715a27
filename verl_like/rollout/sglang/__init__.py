"""SGLang, as a server process for each engine."""
