"""Coordinate sets, the geometry of a layer, and the maps between sets."""
