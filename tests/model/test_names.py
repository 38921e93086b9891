import pytest

from opvet._model.names import chosen_names, unknown_name

KNOWN = ["alias", "gradient"]


def test_a_near_miss_gets_a_guess_and_anything_else_the_list():
    assert unknown_name("check", "gradiant", KNOWN) == (
        "unknown check 'gradiant'. Did you mean 'gradient'? Known: alias, gradient."
    )
    assert unknown_name("check", 7, KNOWN) == "unknown check 7. Known: alias, gradient."


@pytest.mark.parametrize("value", ["alias", ["alias", "alias"], iter(["alias"])])
def test_one_name_or_several(value):
    assert chosen_names("only", value, "check", KNOWN) == {"alias"}


def test_what_is_not_a_known_name_is_refused():
    with pytest.raises(ValueError, match=r"only: unknown check \['alias'\]"):
        chosen_names("only", [["alias"]], "check", KNOWN)
    with pytest.raises(TypeError, match="only takes a list of names, not int"):
        chosen_names("only", 3, "check", KNOWN)
