import tarfile

import pytest


@pytest.fixture(scope="session")
def mesh_models(shared_data, tmp_path_factory):
    """The folder with the maker's `so101_new_calib.xml` and the Menagerie's `so101.xml`."""
    folder = tmp_path_factory.mktemp("maker")
    with tarfile.open(shared_data / "so101_model.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "so101_model"
