"""Prints how many test cases ran. Bazel's own summary counts targets."""

import argparse
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def reports_in(events: Path) -> Iterator[Path]:
    """The JUnit files of one `bazel test --build_event_json_file=EVENTS`."""
    for line in events.read_text(encoding="utf-8").splitlines():
        for output in json.loads(line).get("testResult", {}).get("testActionOutput", []):
            if output["name"] == "test.xml":
                yield Path(unquote(urlparse(output["uri"]).path))


def summary(reports: Iterable[Path]) -> str:
    counts: Counter[str] = Counter()
    for report in reports:
        for case in ElementTree.parse(report).iter("testcase"):
            tags = {child.tag for child in case}
            if tags & {"failure", "error"}:
                counts["failed"] += 1
            elif "skipped" in tags or case.get("status") == "notrun":
                counts["skipped"] += 1
            else:
                counts["passed"] += 1
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", type=Path, help="what --build_event_json_file wrote")
    parser.add_argument("reports", type=Path, nargs="*", help="other JUnit files")
    options = parser.parse_args()
    print(summary([*reports_in(options.events), *options.reports]))


if __name__ == "__main__":
    main()
