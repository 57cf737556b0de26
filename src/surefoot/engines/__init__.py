"""Engines know networks, distributions and derivatives."""
