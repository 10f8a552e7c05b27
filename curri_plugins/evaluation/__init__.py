"""Measures how good a model is: `evaluate`, `compare`, the report and the export."""
