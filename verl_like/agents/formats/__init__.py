"""How models write their tool calls. `parser.ToolCallParser` is the way in."""
