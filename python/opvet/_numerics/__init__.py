"""Probes, noise and comparison: tensors in, numbers out."""
