"""Turns the files of one or more runs into an HTML report. This package does not import torch."""
