"""The MCP server: a thin front on `flopsan.api`."""
