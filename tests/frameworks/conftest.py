import pytest

from tests.frameworks.cases import write_checkpoint, write_images


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The path of each case's checkpoint, written once."""
    written = {}

    def path_of(case):
        if case not in written:
            written[case] = write_checkpoint(case, tmp_path_factory.mktemp(case))
        return written[case]

    return path_of
