import hashlib
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import write
from sklearn.datasets import _lfw

from vmffl.data import download


def test_the_addresses_and_checksums_are_scikit_learns():
    for theirs in _lfw.ARCHIVE, *_lfw.TARGETS:
        assert download.FILES[theirs.filename] == download.Remote(theirs.url, theirs.checksum)


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """A loopback server with stand-ins for LFW's files, whose checksums replace the real ones."""
    write("source/lfw/A/A_0001.jpg", ["picture"])
    for name in download.FILES:
        write(f"served/{name}", [name])
    Path(shutil.make_archive("archive", "gztar", "source")).replace("served/lfw.tgz")
    for name, remote in download.FILES.items():
        checksum = hashlib.sha256(Path("served", name).read_bytes()).hexdigest()
        monkeypatch.setitem(download.FILES, name, replace(remote, checksum=checksum))
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


def test_download_unpacks_and_keeps_what_it_has(cli, mirror):
    Path("served/people.txt").unlink()
    assert "could not download people.txt" in cli("download", "lfw", "data", "--mirror", mirror).err
    assert Path("data/lfw/A/A_0001.jpg").read_text() == "picture\n"
    Path("served/lfw.tgz").unlink()
    cli("download", "lfw", "data", "--mirror", mirror)
    write("data/pairs.txt", ["my own"])
    assert "Move it elsewhere" in cli("download", "lfw", "data", "--mirror", mirror, code=2).err


def test_a_wrong_checksum_leaves_nothing(cli, mirror):
    write("served/lfw.tgz", ["damaged"])
    assert "could not download lfw.tgz" in cli("download", "lfw", "data", "--mirror", mirror, code=1).err
    assert not list(Path("data").glob("lfw*"))
