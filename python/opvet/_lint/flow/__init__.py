"""Follows forward and backward through their source, and records what they do. Judges nothing."""
