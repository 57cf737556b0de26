"""Other libraries' file formats."""
