"""The built-in judges, and a client for OpenAI-compatible servers."""
