"""The report and its formats. Nothing here imports torch."""
