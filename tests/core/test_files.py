import pytest

from robopolicy.errors import UserError
from robopolicy.files import atomic_path, new_folder


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "weights"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as scratch:
        scratch.write_text("half of the n")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("weights", "old")]


def test_a_new_folder_appears_whole_and_never_replaces_one_in_use(tmp_path):
    path = tmp_path / "bundle"
    with new_folder(path) as folder:
        (folder / "graph").write_text("first")
        assert not path.exists()
    with pytest.raises(UserError, match="already exists"), new_folder(path):
        pass
    assert (path / "graph").read_text() == "first"
