from pathlib import Path

from opvet._cli.main import main

KNOWN = Path(__file__).with_name("known_findings.json")


def sweep(device, *flags):
    """The exit status of a sweep of PyTorch's operators, given what is known to be wrong there."""
    checks = "gradient,transforms,mutation,alias"
    return main(["sweep", "--check", checks, "--device", str(device), f"--known={KNOWN}", *flags])
