"""The one sampling engine, behind the prompt scorer, the KL check and online sampling."""
