"""`python -m jitgrad`."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import jitgrad
from jitgrad.__main__ import examples, main
from jitgrad.runtime import cache

MODEL = """
import numpy as np
import jitgrad
from neighbour_of_model import SCALE

def loss(w, x, power=2):
    return SCALE * np.sum((x @ w) ** power)

def rows(x):
    return np.sin(x)

def guarded(x):
    try:
        return x
    except ValueError:
        return 0.0

class Net:
    @jitgrad.jit
    def predict(self, x):
        return np.tanh(x)

net, compiled, number = Net(), jitgrad.jit(rows), 3

if __name__ == "__main__":
    raise SystemExit("the script's own work must not start")
"""
LOSS = ("model.py:loss", "--args", "f64[30]", "f64[100,30]")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the output of a command that succeeds, or with `fails`, its one line of complaint."""
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "neighbour_of_model.py").write_text("SCALE = 0.5")
    (tmp_path / "broken.py").write_text("def f(:")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JITGRAD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])

    def run(*argv, fails=False):
        try:
            status = main(argv)
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert (bool(status), err.count("\n")) == (fails, fails), err
        return err if fails else out

    yield run
    for name in ("model", "broken", "neighbour_of_model"):
        sys.modules.pop(name, None)


def test_show_prints_the_stages_of_a_plain_function_s_gradient(run):
    shown = run("show", *LOSS)
    assert re.findall(r"^# (\w+)$", shown, re.M) == ["forward_ir", "backward_ir", "optimized_ir", "source"]
    lowered = jitgrad.grad(sys.modules["model"].loss).lower(np.ones(30), np.ones((100, 30)))
    assert str(lowered.backward_ir) in shown and lowered.source.rstrip() in shown
    assert run("show", *LOSS, "--stage", "explain").strip() == str(lowered.explain()).strip()
    assert not cache.entries()


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ("model:compiled --args f32[100]", r"x: f32\[x_len\].*sin\(x\)"),
        ("model.py:net.predict --args x=f64[100]", r"tanh\(x\)"),
        ("model.py:compiled --transform grad --args -1.5", r"cos\(x\)"),
        ("model.py:rows --transform jit --args c128[100]", r"c128\[x_len\] = sin"),
        ("model.py:loss --argnums 0 1 --args f64[30] f64[100,30] power=3", r"exponent=2.*return \w+, \w+$"),
    ],
)
def test_ways_to_name_a_function(run, argv, expected):
    assert re.search(expected, run("show", *argv.split(), "--stage", "backward_ir"), re.S)


def test_example_arguments(tmp_path):
    np.save(path := tmp_path / "x.npy", np.arange(3))
    texts = ["{'w': f32[2,3], 'rest': [i64, (bool[4], None)]}", "-2", "'a=b'", str(path), "step=-1e-3"]
    (tree, number, string, loaded), kwargs = examples(texts)
    assert (number, string, loaded.tolist(), kwargs) == (-2, "a=b", [0, 1, 2], {"step": -1e-3})
    assert (tree["w"].shape, tree["w"].dtype, type(tree["rest"][0])) == ((2, 3), np.float32, np.int64)
    assert (tree["rest"][1][0].dtype, tree["rest"][1][1]) == (bool, None)


def test_arguments_are_never_run(run, tmp_path):
    np.save("objects.npy", np.array([{}]))
    assert "cannot read an array" in run("show", "model.py:rows", "--args", "objects.npy", fails=True)
    for text in ("open('made', 'w')", "f64[open('made', 'w')]", "{open('made', 'w'): 1}"):
        assert "cannot read the argument" in run("show", "model.py:rows", "--args", text, fails=True)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("argv", "complaint"),
    [
        ("", "required"),
        ("show model.py", "write file.py:function"),
        ("show absent.py:f", "there is no file absent.py"),
        ("show absent.inner:f", "No module named 'absent'"),
        ("show broken.py:f", "SyntaxError.*broken.py, line 1"),
        ("show model.py:absent", "model.py has no function 'absent'"),
        ("show model.py:number", "model.py has no function 'number'"),
        ("show model.py:loss", "--args"),
        ("show model.py:loss --args f64[3]", "missing"),
        ("show model.py:loss --args f64[3] f64[5,4]", r"ValueError.*model.py:7"),
        ("show model.py:rows --args f64[3]", "grad needs a scalar result"),
        ("show model.py:rows --args f65[3]", r"such as f64\[100,3\]"),
        ("show model.py:rows --args f64[-3]", "cannot read the argument"),
        ("show model.py:rows --args absent.npy", "absent.npy"),
        ("show model.py:rows --args 1.0 --stage best", "invalid choice"),
        ("show model.py:rows --args 1.0 --stage ptx", "cuda"),
        ("show model.py:rows --args 1.0 --transform jit --argnums 0", "no meaning for jit"),
        ("show model.py:rows --args 1.0 --html absent/page.html", "absent/page.html"),
        ("show model.py:guarded --args 1.0", "TraceError.*model.py:13"),
    ],
)
def test_a_mistake_is_one_line(run, argv, complaint):
    assert re.search(f"^jitgrad: .*{complaint}", run(*argv.split(), fails=True))


def test_html_file(run, tmp_path, monkeypatch):
    assert run("show", *LOSS, "--html", "page.html") == ""
    assert "<summary>optimized_ir</summary>" in (tmp_path / "page.html").read_text(encoding="utf-8")
    monkeypatch.setitem(sys.modules, "graphviz", None)
    assert "`notebook` extra" in run("show", *LOSS, "--html", "other.html", fails=True)


def test_environment(run, tmp_path, monkeypatch):
    (installed := tmp_path / "jitgrad-0.dist-info").mkdir()
    needs = ["numpy>=2", 'pytest[x]>=8; extra == "some"', 'not-there; os_name == "posix" and extra == "some"']
    needs += ['jitgrad[other,some]; extra == "all"', 'numpy; extra == "all"']
    (installed / "METADATA").write_text("Name: jitgrad\n" + "".join(f"Requires-Dist: {need}\n" for need in needs))
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    facts = dict(re.split(r"  +", line, maxsplit=1) for line in run("env").splitlines())
    assert (facts["threads"], facts["cache"]) == ("1", str(tmp_path / "cache"))
    assert facts["requires"] == f"numpy {np.__version__}" and facts["jitgrad"].startswith(jitgrad.__version__)
    assert facts["extra some"] == f"pytest {pytest.__version__}, not-there (missing)"
    assert facts["extra all"] == f"jitgrad[other,some], numpy {np.__version__}"


def test_cache_lists_the_latest_first_with_its_function(run):
    assert run("cache").startswith("0 entries, 0.0 MB of 256 MB")
    for age, label in enumerate(["newer", "old\ner"]):
        before = set(cache.entries())
        cache.read_or_make(label, lambda: bytes(2**19), label)
        os.utime((set(cache.entries()) - before).pop().path, (0, 1e9 - age))
    _, first, second, total = run("cache").splitlines()
    assert re.fullmatch(r"[0-9a-f]{12} +512 KB  2001-09-0\d \d\d:\d\d  newer", first) and second.endswith(r"old\ner")
    assert total.startswith("2 entries, 1.0 MB of 256 MB")
    assert cache.read_or_make("old\ner", bytes, "another name") == (bytes(2**19), True)
    assert len(cache.evict(2**20)) == 1 and [entry.label() for entry in cache.entries()] == ["old\\ner"]


def test_a_compiled_function_is_listed_by_name(run):
    def cube(x):
        return x**3

    assert jitgrad.grad(cube)(2.0) == 12.0
    assert re.search(r"  cube$", run("cache"), re.M)


def test_clearing_leaves_the_user_s_files(run):
    assert run("clear-cache").startswith("removed 0 entries")
    cache.read_or_make("kernel", lambda: b"code")
    folder, key = cache.folder(), "0" * 64
    (folder / f"{key}killed.partial").touch()
    (folder / f"{key}.kernel").mkdir()
    theirs = [folder / name for name in ("notes.kernel", f"{key}.txt", f"{key}.kernel/{key}.kernel")]
    for path in theirs:
        path.write_text("mine")
    assert run("clear-cache").startswith("removed 2 entries")
    assert {path for path in folder.rglob("*") if path.is_file()} == set(theirs)


def test_as_a_program(run):
    command = [sys.executable, "-m", "jitgrad", "show", "model:loss", "--args", "f64[3]"]
    failed = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (failed.returncode, failed.stdout, failed.stderr.count("\n")) == (1, "", 1)
    assert "missing" in failed.stderr
