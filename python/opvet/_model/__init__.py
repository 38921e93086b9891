"""Findings, results and the catalogue of codes. Nothing here imports torch."""
