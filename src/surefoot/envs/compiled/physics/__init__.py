"""MuJoCo under a compiled environment: its library, its C structs and its state."""
