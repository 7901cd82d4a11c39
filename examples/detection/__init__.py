"""The parts of detect.py: synthetic scenes, KITTI folders, training, scoring and drawing."""
