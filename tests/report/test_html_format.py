import math
from html.parser import HTMLParser

from hypothesis import given, settings

from opvet import Report, Result
from opvet._model.finding import printable
from tests.report.samples import finding, full_report, report_of, texts


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(report.to_html().encode("ascii").decode())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def values(self, tag, name):
        return [attrs[name] for other, attrs in self.tags if other == tag and name in attrs]

    @property
    def outline(self):
        return [(tag, list(attrs)) for tag, attrs in self.tags]


def test_it_shows_all_parts_of_the_report():
    text = "".join(Page(full_report()).texts)
    for part in [
        "opvet: FAILED",
        "the gradient of `x` is wrong",
        "kernels/norm.py:41:9, in Norm.backward",
        "return dx\n^",
        "is the last block left out?",
        "Backward is not the derivative of forward.",
        "nothing requires grad",
        "ValueError: too small",
        "known: straight through",
    ]:
        assert part in text


def test_it_refers_to_nothing_but_itself():
    page = Page(full_report())
    targets = [attrs[key] for _, attrs in page.tags for key in ("href", "src") if key in attrs]
    assert targets and set(targets) <= {f"#{name}" for name in page.values("article", "id")}
    assert "url(" not in full_report().to_html()


def test_the_worst_row_is_first_and_a_cell_shows_its_worst_result():
    results = [
        Result("a", "transforms", "skipped"),
        Result("a", "transforms", "passed"),
        Result("b", "transforms", "passed"),
        Result("b", "transforms", "failed"),
    ]
    page = Page(Report([], results))
    assert page.values("tr", "data-name") == ["b", "a"]
    assert page.values("td", "class") == ["failed", "passed"]


def test_a_row_of_a_sweep_links_to_its_operators_findings():
    results = [Result("add in float32", "gradient", "failed"), Result("addr", "alias", "passed")]
    page = Page(Report([finding(subject="add")], results))
    assert page.values("a", "href") == ["#finding-1"] * 2  # The finding's own, and one row's.


def test_every_cell_with_an_error_tells_its_size():
    grid = ((0.0, 1e-9, 0.052), (250.0, math.inf, math.nan))
    page = Page(Report([finding(error_map=grid)], []))
    assert page.values("td", "title") == ["1e-07%", "5.2%", "25000%", "not finite", "not finite"]


@settings(max_examples=25)
@given(texts.filter(bool))
def test_any_words_add_no_element_or_attribute(text):
    page = Page(report_of(text))
    assert page.outline == Page(report_of("plain")).outline
    assert page.values("tr", "data-name") == [printable(text)]
