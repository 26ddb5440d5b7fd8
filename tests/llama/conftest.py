from functools import cache

import pytest

from deixis.export.pipeline import export


@pytest.fixture(scope="session")
def ggufs(tmp_path_factory, cases):
    """The export of one of `support.families`. These need no download."""

    @cache
    def at(name, precision):
        case, folder = cases(name), tmp_path_factory.mktemp("gguf") / "bundle"
        return export(
            case.model, folder, adapter=case.adapter, backend="gguf", precision=precision, hands="none"
        )

    return at
