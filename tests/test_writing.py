import os
import stat

import pytest

from mhc_np import verify
from mhc_np.cli import main
from mhc_np.files.writing import write_atomically

VECTORS = ["--convention", "plain", "--op", "sinkhorn", "--cases", "mild"]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(scope="module")
def failure():
    return verify.check("sinkhorn", lambda z: z, convention="plain", cases=["mild"])


@pytest.mark.parametrize("private", [0o700, 0o2750])
def test_a_folder_keeps_its_mode(private, failure, tmp_path):
    for name in ("saved", "vectors"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(private)
    failure.save(tmp_path / "saved")
    assert main(["vectors", str(tmp_path / "vectors"), *VECTORS]) == 0
    assert mode(tmp_path / "saved") == mode(tmp_path / "vectors") == private


def test_what_is_overwritten_in_a_folder_keeps_its_mode(failure, tmp_path):
    failure.save(tmp_path)
    (tmp_path / "manifest.json").chmod(0o600)
    (tmp_path / "sinkhorn").chmod(0o700)
    failure.save(tmp_path, overwrite=True)
    assert (mode(tmp_path / "manifest.json"), mode(tmp_path / "sinkhorn")) == (0o600, 0o700)


def test_a_word_does_not_overwrite(failure, tmp_path):
    failure.save(tmp_path)
    before = (tmp_path / "manifest.json").stat().st_ino
    with pytest.raises(TypeError, match="overwrite"):
        failure.save(tmp_path, overwrite="no")
    assert (tmp_path / "manifest.json").stat().st_ino == before


def test_a_file_keeps_its_mode_its_owner_and_its_links(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.write_bytes(b"old")
    file.chmod(0o600)
    if os.geteuid() == 0:
        os.chown(file, 1234, 5678)
    owner = file.stat().st_uid, file.stat().st_gid
    link.symlink_to(file)
    write_atomically(link, b"new")
    assert (file.read_bytes(), mode(file), link.is_symlink()) == (b"new", 0o600, True)
    assert (file.stat().st_uid, file.stat().st_gid) == owner
