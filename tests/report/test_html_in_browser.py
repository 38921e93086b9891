"""The page as Chromium lays it out. These run where `chromium` is on PATH."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from opvet import Report, Result
from opvet._model.finding import printable
from tests.report.samples import AWKWARD, full_report, report_of

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--allow-file-access-from-files",  # For the driver to look into its frames.
    "--dump-dom",
]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What driver.html observes of three pages, in one run of the browser."""
    folder = tmp_path_factory.mktemp("pages")
    results = [
        Result(f"op{n} in float32", check, "failed" if n == 1234 else "passed", "5 samples")
        for n in range(1400)
        for check in ("alias", "gradient")
    ]
    pages = {"full": full_report(), "awkward": report_of(AWKWARD), "sweep": Report([], results)}
    for name, report in pages.items():
        (folder / f"{name}.html").write_text(report.to_html())
    driver = Path(shutil.copy(Path(__file__).parent / "driver.html", folder))
    flags = [*FLAGS, f"--user-data-dir={folder / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # It refuses to start as root otherwise.
    run = subprocess.run(
        [CHROMIUM, *flags, driver.as_uri()],
        capture_output=True,
        text=True,
        timeout=240,
        # Its socket goes in TMPDIR, and a test runner's can be too long a path for one.
        env={"PATH": os.environ["PATH"], "HOME": str(folder)},
    )
    output = re.search("<output>(.+?)</output>", run.stdout)
    assert output, run.stderr
    return json.loads(html.unescape(output[1]))


def test_a_lost_last_block_is_the_darkest_and_lowest_band(seen):
    (clean, _), (_, slight), (lost, _) = seen["map"]
    assert clean["top"] < slight["top"] < lost["top"]
    assert min(lost["width"], lost["height"]) > 20
    assert lost["brightness"] < 0.5 * min(slight["brightness"], clean["brightness"])
    assert slight["colour"] != clean["colour"]


def test_a_click_on_an_outcome_shows_why(seen):
    assert seen["detailVisible"] == [False, True]


def test_the_filter_finds_a_row_among_1400(seen):
    assert seen["firstRow"] == "op1234 in float32"
    assert seen["visibleRows"] == {"all": 1400, "searched": 11, "troubled": 1}
    assert seen["counter"] == "1 of 1400 rows"


def test_the_header_stays_in_view(seen):
    assert seen["scrolled"] > 10_000 and 0 <= seen["headerTop"] < 100


def test_a_users_words_stay_text(seen):
    assert seen["subject"] == printable(AWKWARD)
    assert (seen["images"], seen["scripts"]) == (0, 1)


def test_the_page_fits_a_phone(seen):
    assert seen["overflow"] == 0
