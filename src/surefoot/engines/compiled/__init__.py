"""The engine for MLPs: hand-derived gradients, compiled by Numba."""
