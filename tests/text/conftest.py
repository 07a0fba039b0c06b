import pytest

from rnn.cli import main
from tests.helpers import SMALL, write_words


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """Holds pairs.tsv, and in model/, a model that spells words backwards."""
    folder = tmp_path_factory.mktemp("trained")
    pairs = write_words(folder / "pairs.tsv", 1500)
    assert main(["train", str(pairs), "--out", str(folder / "model"), "--epochs", "10", *SMALL]) == 0
    return folder
