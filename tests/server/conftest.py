from contextlib import ExitStack

import pytest

from support.server import serving


@pytest.fixture
def serve(tmp_path):
    """Starts a server for one test. To share one, use `serving` in a module's fixture."""
    with ExitStack() as stack:
        yield lambda *words, **options: stack.enter_context(serving(tmp_path, *words, **options))
