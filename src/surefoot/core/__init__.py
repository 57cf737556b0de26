"""What every other package names: errors, settings, space layouts and plain records."""
