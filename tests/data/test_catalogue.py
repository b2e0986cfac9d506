"""Downloads, from a loopback server that stands in for the catalogue's addresses."""

import concurrent.futures
import hashlib
import http.server
import socket
import threading
import time

import numpy as np
import pytest
import tensorflow_datasets as tfds
import toys

import bcl_jax as bj
from bcl_jax import cli
from bcl_jax.data import downloads

REMEDIES = r"(?s)bcl-jax prepare mnist.*data\.dir.*:quick"


def serve_catalogue(monkeypatch, folder, port):
    infos = {
        f"http://127.0.0.1:{port}/{path.name}": tfds.download.checksums.UrlInfo(
            tfds.core.utils.Size(path.stat().st_size),
            hashlib.sha256(path.read_bytes()).hexdigest(),
            path.name,
        )
        for path in folder.iterdir()
    }
    monkeypatch.setattr(type(tfds.builder("mnist")), "url_infos", infos)
    return infos


@pytest.fixture
def served(tmp_path):
    return toys.write_idx(tmp_path / "served")


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves a folder with byte ranges. Each GET first takes the next of the server's `faults`."""

    def do_HEAD(self):
        self.send_response(200)
        self.end_headers()

    def do_GET(self):
        fault = self.server.faults.pop(0) if self.server.faults else None
        content = (self.server.folder / self.path.rpartition("/")[2]).read_bytes()
        asked = int(self.headers.get("Range", "bytes=0-")[6:-1])
        start = 0 if fault == "no ranges" else asked
        self.server.starts.append(asked)
        self.send_response({"redirect": 302, "missing": 404}.get(fault, 206 if start else 200))
        self.send_header("Location", f"/moved{self.path}")
        self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        if fault != "cut unannounced":
            self.send_header("Content-Length", len(content) - start)
        self.end_headers()
        cut = fault in ("cut", "stall", "cut unannounced")
        self.wfile.write(content[start : -9 if cut else None])
        time.sleep({"stall": 0.5, "slow": 0.3}.get(fault, 0))

    def log_message(self, *args):
        pass


@pytest.fixture
def server(served):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.faults, server.starts = served, [], []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def infos(served, server, monkeypatch):
    return serve_catalogue(monkeypatch, served, server.server_port)


@pytest.fixture
def fetch(served, server, tmp_path):
    """Downloads a file of several chunks, and says whether it arrived whole."""
    content, path = np.random.default_rng(0).bytes(2**21), tmp_path / "cache/large"
    (served / "large").write_bytes(content)

    def fetch():
        url = f"http://127.0.0.1:{server.server_port}/large"
        downloads.download(url, path, len(content), hashlib.sha256(content).hexdigest())
        return path.read_bytes() == content

    return fetch


@pytest.mark.parametrize("faults", [["cut"], ["stall"], ["redirect", "cut", "redirect"]], ids=str)
def test_a_transfer_resumes_near_where_it_broke(server, fetch, faults, monkeypatch, capsys):
    monkeypatch.setattr(downloads, "STALL_SECONDS", 0.3)
    server.faults += faults
    assert fetch()
    assert server.starts[-1] > 2**20
    assert "100%" in capsys.readouterr().err


def test_a_cut_is_called_a_cut_and_the_next_try_resumes(server, fetch, monkeypatch, tmp_path):
    monkeypatch.setattr(downloads, "RETRIES", 0)
    server.faults += ["cut", "no ranges", "no ranges"]
    for cause in "incomplete", "byte range":
        with pytest.raises(downloads.DownloadError, match=f"{cause}.*resumes it, unless you"):
            fetch()
    assert fetch()
    assert server.starts[-1] > 2**20
    assert {path.name for path in (tmp_path / "cache").iterdir()} <= {"large", ".lock"}


@pytest.mark.parametrize(("fault", "cause"), [("cut unannounced", "was cut"), ("missing", "404")])
def test_a_failure_has_its_own_cause_and_spoils_no_later_try(server, fetch, fault, cause):
    server.faults.append(fault)
    with pytest.raises(downloads.DownloadError, match=cause):
        fetch()
    assert fetch()


def test_of_several_at_once_only_one_downloads(server, fetch):
    server.faults.append("slow")
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: fetch(), range(3)))
    assert server.starts == [0]


def forbid_sockets(monkeypatch):
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("Network is unreachable")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    return attempts


@pytest.mark.usefixtures("infos")
def test_prepared_data_trains_with_no_connection_attempt(monkeypatch, tmp_path, capsys):
    assert cli.main(["prepare", "mnist"]) == 0
    assert "40 training and 20 test" in capsys.readouterr().out
    attempts = forbid_sockets(monkeypatch)
    np.testing.assert_array_equal(bj.load_dataset("mnist").train.x, toys.idx_arrays()[0])
    assert cli.main(["run", "--config=smnist_icl:sgd", f"--workdir={tmp_path}"]) == 0
    assert attempts == []


def test_tfds_finds_the_download_in_its_own_cache(infos, tmp_path, monkeypatch):
    bj.load_dataset("mnist")
    attempts = forbid_sockets(monkeypatch)
    manager = tfds.download.DownloadManager(
        download_dir=tmp_path / "tfds/downloads", dataset_name="mnist", url_infos=infos
    )
    monkeypatch.setattr(manager, "_download", attempts.append)
    assert [path.stat().length for path in manager.download(list(infos))] == [
        i.size for i in infos.values()
    ]
    assert attempts == []


@pytest.mark.usefixtures("infos")
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: content[::-1], "wrong checksum"),
        (lambda content: b"<html>Please log in</html>", "a page in place of the file"),
        (lambda content: content * 2, "sends more than"),
    ],
)
def test_a_wrong_download_is_not_kept(served, tmp_path, spoil, cause):
    path = served / "train-images-idx3-ubyte.gz"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(bj.UserError, match=cause):
        bj.load_dataset("mnist")
    assert not list(tmp_path.glob("tfds/**/*.gz*"))


@pytest.mark.usefixtures("infos")
def test_a_damaged_cache_is_noticed(tmp_path):
    bj.load_dataset("mnist")
    next(tmp_path.glob("tfds/downloads/mnist/*.gz")).write_bytes(b"")
    with pytest.raises(bj.UserError, match="is damaged"):
        bj.load_dataset("mnist")


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "kmnist"])
def test_no_network_and_no_data_names_the_remedies(name, monkeypatch):
    attempts = forbid_sockets(monkeypatch)
    with pytest.raises(bj.UserError, match=REMEDIES.replace("mnist", name)):
        bj.load_dataset(name)
    assert len(attempts) == 1


def test_a_silent_server_is_given_up_on(served, monkeypatch):
    monkeypatch.setattr(downloads, "ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        serve_catalogue(monkeypatch, served, silent.getsockname()[1])
        with pytest.raises(bj.UserError, match=REMEDIES):
            bj.load_dataset("mnist")


def test_a_hanging_name_lookup_is_given_up_on(monkeypatch):
    monkeypatch.setattr(downloads, "ANSWER_SECONDS", 0.2)
    released = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: released.wait(30) and [])
    with pytest.raises(bj.UserError, match="no answer"):
        bj.load_dataset("mnist")
    released.set()
