"""The one training loop, its settings, its hooks and the run folder."""
