"""What changes when a launcher such as torchrun starts one `opvet run` for each rank."""

import fcntl
import os
from pathlib import Path


def rank() -> int | None:
    """None unless there are several."""
    own, count = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(own) if own.isdecimal() and count.isdecimal() and int(count) > 1 else None


def own_file(file: Path | None) -> Path | None:
    """`report.json` becomes `report.rank1.json`."""
    if file is None or rank() is None or (file.exists() and not file.is_file()):
        return file
    return file.with_name(f"{file.stem}.rank{rank()}{file.suffix}")


class Peers:
    """The ranks on this machine. Each holds a shared lock on the folder that torchrun gives them.

    torchrun ends them all once one has failed. So a rank that fails only by its findings waits,
    while the others save their checkpoints and do their own replays.
    """

    def __init__(self) -> None:
        self._folder: int | None = None
        error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # FOLDER/RANK/error.json
        if error_file.is_absolute() and error_file.parent.is_dir():
            self._folder = os.open(error_file.parent.parent, os.O_RDONLY)
            fcntl.flock(self._folder, fcntl.LOCK_SH)

    def wait(self) -> None:
        if self._folder is not None:
            fcntl.flock(self._folder, fcntl.LOCK_UN)
            fcntl.flock(self._folder, fcntl.LOCK_EX)
            fcntl.flock(self._folder, fcntl.LOCK_UN)
