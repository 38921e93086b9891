"""When two names in the source are likely to mean the same thing."""


def is_related(first: str, second: str) -> bool:
    """One has all the words of the other, as `q_saved` has those of `q`."""
    words, others = (set(filter(None, name.split("_"))) for name in (first, second))
    return bool(words and others) and (words <= others or others <= words)
