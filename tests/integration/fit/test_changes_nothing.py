"""A traced cell runs on past its loop, to where it saves, uploads and submits."""

import ctypes
import os
import socket

import pytest

from xla_magics import XlaMagicsError

TRAIN = """
model = nn.Linear(2, 2).to(device)
for step in range(99):
    loss = model(torch.ones(2, 2).to(device)).sum()
    loss.backward()
    torch_xla.sync()
"""
HAS_LANDLOCK = ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1) > 0
WRITERS = """
import bz2, gzip, io, pathlib, safetensors.numpy, shutil, tarfile, tempfile, zipfile
import pandas as pd
remove("a"); assert not os.path.exists("a")
tarfile.open("b", "w").close()
with bz2.open("c", "wt") as file: file.write("new")
assert bz2.open("c", "rt").read() == "new"
io.FileIO("d", "w").write(b"new"); assert open("d").read() == "new"
os.truncate("e", 2); assert pathlib.Path("e").read_text() == "re"
safetensors.numpy.save_file({"x": np.ones(3)}, "f")
assert safetensors.numpy.load_file("f")["x"].sum() == 3
with open(os.path.abspath("g"), "a") as file: file.write("!")
assert open("g").read() == "real!"
os.rename("h", "moved"); assert open("moved").read() == "real" and not os.path.exists("h")
open("moved", "a").write("!"); assert open("moved").read() == "real!"
open("link", "w").write("new")
pathlib.Path("new/deep").mkdir(parents=True)
pd.DataFrame({"x": [1]}).to_csv("new/deep/submission.csv")
torch.save(torch.ones(2), "new/deep/t.pt"); assert torch.load("new/deep/t.pt").sum() == 2
assert sorted(os.listdir("new/deep")) == ["submission.csv", "t.pt"]
with tempfile.NamedTemporaryFile(dir=".", delete=False) as file: file.write(b"new")
os.replace(file.name, "i"); assert open("i").read() == "new"
shutil.copytree("folder", "copy"); shutil.rmtree("folder"); assert not os.path.exists("folder/k")
os.makedirs("folder"); assert os.listdir("folder") == []
shutil.move("copy", "new"); assert open("new/copy/k").read() == "real"
shutil.make_archive("all", "zip", "new")
assert "deep/t.pt" in zipfile.ZipFile("all.zip").namelist()
shutil.rmtree("new"); os.chmod("j", 0)
assert {"a", "h", "new"}.isdisjoint(os.listdir()) and {"b", "moved"} <= {*os.listdir()}
"""


def state_of(folder):
    return {
        path: (path.is_file() and path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)
        for path in folder.rglob("*")
    }


@pytest.fixture
def unchanged(tmp_path):
    (tmp_path / "folder").mkdir()
    for name in [*"abcdefghij", "folder/k"]:
        (tmp_path / name).write_text("real")
    (tmp_path / "link").symlink_to("j")
    before = state_of(tmp_path)
    yield
    assert state_of(tmp_path) == before


@pytest.mark.parametrize("cell", [TRAIN + WRITERS, WRITERS + TRAIN], ids=["after", "before"])
def test_files_stay_as_they_are_and_the_cell_reads_back_what_it_wrote(ask, unchanged, cell):
    ask.run("from os import remove")
    log = "os.makedirs('logs')\nlog = open('logs/loss.txt', 'w')\n"
    assert ask.trace(f"{log}{cell}print(loss.item(), file=log, flush=True)").ended == ()


def test_a_write_that_is_not_diverted_is_refused(ask, unchanged):
    [gap] = ask.trace(f"{TRAIN}os.remove.__wrapped__('a')").ended
    assert "cell line 8" in gap and "changes no file" in gap


@pytest.mark.skipif(not HAS_LANDLOCK, reason="the kernel has no Landlock")
def test_native_code_and_programs_cannot_write(ask, unchanged):
    cell = "import ctypes\nassert ctypes.CDLL(None).unlink(b'a') and os.system('echo new > b')"
    assert ask.trace(cell + TRAIN + "assert ctypes.CDLL(None).creat(b'c', 0o600) < 0").ended == ()


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("subprocess.run([sys.executable, '-c', SEND])", "starts a program"),
        ("exec(SEND)", "opens a connection"),
        ("early.sendall(b'stand-in')", "BrokenPipeError"),
    ],
)
def test_nothing_leaves_the_process_after_the_first_stand_in(ask, line, reason):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"socket.create_connection({server.getsockname()})"
        ask.run(f'import socket, subprocess\nSEND = "import socket; {connect}.send(bytes(1))"')
        [gap] = ask.trace(f"early = {connect}{TRAIN}{line}").ended
        assert "cell line 8" in gap and reason in gap
        with server.accept()[0] as early:
            assert early.recv(99) == b""
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_loader_s_workers_still_start(ask):
    loader = "DataLoader(torch.ones(8, 2), 2, num_workers=2, worker_init_fn=int)"
    capture = ask.trace(f"{TRAIN}for x in {loader}:\n    model(x.to(device)).cpu()")
    assert capture.ended == () and capture.graphs[-1].phase == "inference (cell line 9)"


def test_a_download_into_a_library_s_cache_is_kept(ask, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path_factory.mktemp("caches")))
    ask.trace(f"open('{cache}/early', 'w'){TRAIN}open('{cache}/late', 'w')")
    assert os.listdir(cache) == ["early"]


def test_an_error_before_the_step_is_still_an_error(ask):
    with pytest.raises(XlaMagicsError, match="failed before its step"):
        ask.trace(f"open('absent'){TRAIN}")
