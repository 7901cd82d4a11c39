"""The parts of detect.py: synthetic scenes, scoring and drawing."""
