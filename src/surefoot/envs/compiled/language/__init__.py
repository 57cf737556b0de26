"""Python's and NumPy's rules for compiled code, where Numba has rules of its own."""
