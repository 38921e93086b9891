import json

from tools import count_tests

REPORT = """<testsuites><testsuite>
  <testcase name="a"/>
  <testcase name="b"><system-out>text</system-out></testcase>
  <testcase name="c" status="run"/>
  <testcase name="d"><failure/></testcase>
  <testcase name="e"><skipped/><error/></testcase>
  <testcase name="f"><skipped/></testcase>
  <testcase name="DISABLED_g" status="notrun"/>
</testsuite></testsuites>"""


def test_counts_the_cases_of_every_report_that_the_events_name(tmp_path):
    report = tmp_path / "a report.xml"
    report.write_text(REPORT)
    outputs = [
        {"name": "test.log", "uri": "file:///log"},
        {"name": "test.xml", "uri": report.as_uri()},
    ]
    result = {"testResult": {"testActionOutput": outputs}}
    events = tmp_path / "events.json"
    events.write_text("\n".join(map(json.dumps, [{"started": {}}, result, result])))
    assert count_tests.summary(count_tests.reports_in(events)) == "6 passed, 4 failed, 4 skipped"
