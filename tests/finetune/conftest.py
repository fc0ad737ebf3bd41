import pytest
import tiny

FACTORY = """
import tiny

def build():
    model = tiny.network()
    model.preprocess, model.classes = tiny.PREPROCESSING, tiny.CLASSES
    return model
"""


@pytest.fixture(autouse=True)
def own_model_index(tmp_path, monkeypatch):
    monkeypatch.setenv("APT_BENCH_MODEL_INDEX", str(tmp_path / "index"))


@pytest.fixture
def another_machine(tmp_path, monkeypatch):
    """Call it to forget which models were trained here."""
    return lambda: monkeypatch.setenv("APT_BENCH_MODEL_INDEX", str(tmp_path / "other-index"))


@pytest.fixture(scope="session")
def edits(tmp_path_factory):
    """Photos 0 to 7, of which 6 have an edit."""
    return tiny.image_set(tmp_path_factory.mktemp("sets") / "edits")


@pytest.fixture
def factory(tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    return f"{tmp_path}/net.py:build"
