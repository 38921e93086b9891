"""Which results the loss uses: each alone, and all but one."""

from collections.abc import Iterator

from opvet._vary.variation import MOST_SINGLES, Origin, Variation, stated


def derive(origin: Origin) -> Iterator[Variation]:
    names = [name for name, result in origin.results.items() if result.requires_grad]
    if len(names) < 2:
        return
    subsets: list[tuple[str, ...]] = [(name,) for name in names[:MOST_SINGLES]]
    subsets += [tuple(other for other in names if other != name) for name in names[:MOST_SINGLES]]
    for used in dict.fromkeys(subsets):
        yield Variation(
            name="results",
            description=stated([name for name in names if name not in used], "not used"),
            make=lambda: origin.sample,
            checks=("backward",),
            trusted=True,
            used=used,
        )
