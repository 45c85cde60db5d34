import pytest

from convtune.formats import Defaults, read_cases


@pytest.fixture
def notes():
    return []


@pytest.fixture
def read_file(tmp_path, notes):
    """The problems of a workload file with the given text or bytes, and the given flags."""

    def read(content, **flags):
        path = tmp_path / "work.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        cases = read_cases([], [path], Defaults.from_flags(**flags), notes.append)
        return [case.problem for case in cases]

    return read
