"""Reading a reply as it arrives: stop strings, thinking and tool calls."""
