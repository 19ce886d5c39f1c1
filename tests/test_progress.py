"""The line that a slow compilation shows on a terminal, watched through a pseudo-terminal."""

import io
import os
import pty
import re
import select
import signal
import subprocess
import sys
import threading
import time

import pytest

from jitgrad.runtime import progress as module
from jitgrad.runtime.progress import progress

ERASE = "\r\x1b[K"


class Terminal:
    def __init__(self):
        self.master, slave = pty.openpty()
        self.stream, self.received = open(slave, "w", encoding="utf-8"), b""

    def read(self, seconds=0.05):
        while select.select([self.master], [], [], seconds)[0]:
            self.received += os.read(self.master, 2**16)
            seconds = 0
        return self.received.decode(errors="replace")

    def wait_for(self, text):
        deadline = time.monotonic() + 60
        while text not in self.read():
            assert time.monotonic() < deadline, self.received

    def screen(self):
        """What can still be seen: the last thing written on each line since it was erased."""
        return [line.rpartition(ERASE)[2] for line in self.read().split("\r\n")]


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    opened = Terminal()
    yield opened
    opened.stream.close()
    os.close(opened.master)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(module, "DELAY", 0.01)
    monkeypatch.setattr(module, "INTERVAL", 0.01)


def test_slow_work_shows_each_phase_on_one_line_and_leaves_nothing(terminal, impatient, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.stream)
    threads = threading.active_count()
    with progress("loss", "differentiating") as phase:
        terminal.wait_for("differentiating")
        phase("optimising")
        terminal.wait_for("optimising")
    assert re.search(r"jitgrad: compiling 'loss', \d+ s: optimising", terminal.read())
    assert terminal.screen() == [""] and threading.active_count() == threads


def test_an_error_leaves_nothing(terminal, impatient, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.stream)
    with pytest.raises(KeyError), progress("loss"):
        terminal.wait_for("loss")
        raise KeyError
    assert terminal.screen() == [""]


def test_a_name_cannot_control_the_terminal(terminal, impatient, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.stream)
    with progress("é\n\x1b[2J"):
        terminal.wait_for(r"é\n\x1b[2J")
    assert terminal.screen() == [""] and "\x1b[2J" not in terminal.read()


def test_quick_work_writes_nothing(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.stream)
    with progress("loss"):
        time.sleep(0.05)
    assert terminal.read() == ""


def test_nothing_is_written_unless_the_line_can_be_erased(terminal, impatient, monkeypatch):
    log, closed = io.StringIO(), io.StringIO()
    closed.close()
    for stream, kind in ((log, "xterm"), (None, "xterm"), (closed, "xterm"), (terminal.stream, "dumb")):
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setenv("TERM", kind)
        with progress("loss") as phase:
            phase("optimising")
            time.sleep(0.05)
    assert log.getvalue() == terminal.read() == ""


def test_ctrl_c_in_a_real_compilation_leaves_nothing(terminal, tmp_path):
    script = """
import signal, time
import jitgrad
from jitgrad.runtime import kernels

signal.signal(signal.SIGINT, signal.default_int_handler)
kernels.builder().compile_kernel = lambda source: time.sleep(60)

def loss(x):
    return x * x

try:
    jitgrad.grad(loss)(1.0)
except KeyboardInterrupt:
    print("stopped")
"""
    environment = os.environ | {"JITGRAD_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=terminal.stream, stderr=terminal.stream, env=environment) as child:
        try:
            terminal.wait_for("generating machine code")
        finally:
            child.send_signal(signal.SIGINT)
    assert int(re.search(r"compiling 'loss', (\d+) s", terminal.read())[1]) >= 2
    assert terminal.screen() == ["stopped", ""]
