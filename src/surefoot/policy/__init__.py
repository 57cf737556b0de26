"""A policy: spaces, normaliser and network together, and its file."""
