"""A team as other programs see it: an MCP server, or an A2A agent."""
