"""The built-in judges, and the client of a server."""
