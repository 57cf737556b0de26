"""The public functions. They resolve settings and put the parts together."""
