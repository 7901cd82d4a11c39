"""The parts of segment.py."""
