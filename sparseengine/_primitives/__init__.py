"""The operations on features that all others are made of, each defined once."""
