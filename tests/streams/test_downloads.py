import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tta_core.downloads import DataError, Origin, atomic, data_dir, fetch, fetch_member

BODY = bytes(range(256)) * 64


def archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name in ("set/a/one.bin", "set/a/two.bin", "set/b.bin"):
            info = tarfile.TarInfo(name)
            info.size = len(BODY)
            tar.addfile(info, io.BytesIO(BODY))
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        body = archive() if self.path.endswith(".tar") else BODY
        self.send_response(404 if self.path == "/absent" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:5000] if self.path == "/cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TTA_DATA", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def origin(server, path, body=BODY):
    url = f"http://127.0.0.1:{server.server_port}/{path}"
    return Origin(url, f"sha256:{hashlib.sha256(body).hexdigest()}")


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_a_file_is_downloaded_once_with_a_progress_bar(server, tmp_path, capsys):
    for _ in range(2):
        assert fetch("set/file", origin(server, "file")).read_bytes() == BODY
    assert server.asked == ["/file"]
    assert files(tmp_path) == ["set/file"]
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [("file", b"other", "wrong checksum"), ("cut", BODY, "Chunked"), ("absent", BODY, "HTTPError")],
    ids=["checksum", "cut", "absent"],
)
def test_nothing_is_kept_of_a_failed_download(server, tmp_path, path, body, reason):
    with pytest.raises(DataError, match=reason):
        fetch("file", origin(server, path, body))
    assert list(tmp_path.iterdir()) == []


def test_offline_says_which_file_to_put_where(server, tmp_path):
    server.shutdown()
    server.server_close()
    with pytest.raises(DataError) as caught:
        fetch("set/file", origin(server, "file"))
    assert origin(server, "file").url in str(caught.value)
    (tmp_path / "set" / "file").write_bytes(BODY)
    assert str(fetch("set/file", origin(server, "file"))) in str(caught.value)


def test_a_different_local_file_is_refused_and_left_alone(server, tmp_path):
    (tmp_path / "file").write_bytes(b"mine")
    with pytest.raises(DataError, match="Move it away"):
        fetch("file", origin(server, "file"))
    assert (tmp_path / "file").read_bytes() == b"mine"


def test_members_are_unpacked_from_one_download(server, tmp_path):
    source = origin(server, "set.tar", archive())
    assert fetch_member("set/b.bin", source).read_bytes() == BODY
    assert files(fetch_member("set/a", source, into="here")) == ["one.bin", "two.bin"]
    with pytest.raises(DataError, match="does not hold set/c"):
        fetch_member("set/c", source)
    assert server.asked == ["/set.tar"]
    assert files(tmp_path) == ["here/set/a/one.bin", "here/set/a/two.bin", "set.tar", "set/b.bin"]


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(path) as draft:
        draft.write_text("new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_the_default_folder_is_outside_the_working_directory(monkeypatch):
    monkeypatch.delenv("TTA_DATA", raising=False)
    assert data_dir().is_absolute()
    assert "tta_core" in data_dir().parts
