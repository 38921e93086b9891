import pytest

import opvet


@pytest.fixture
def check(request):
    """Runs the one check that the test file names in CHECK, on the example alone."""

    def run(fn, *args, **options):
        only = [request.module.CHECK]
        return opvet.check(fn, args, only=only, vary=False, raise_exception=False, **options)

    return run
