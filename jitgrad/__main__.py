"""The command line: `python -m jitgrad`. Each command gives its lines of output."""

import argparse
import ast
import importlib.util
import inspect
import operator
import platform
import re
import shutil
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import jitgrad
from jitgrad import processor
from jitgrad.api.function import Function
from jitgrad.backends.cpu import machine
from jitgrad.extras import require
from jitgrad.runtime import cache
from jitgrad.tracing.source import signature_of

STAGES = ("forward_ir", "backward_ir", "optimized_ir", "source", "llvm", "asm", "ptx", "explain")
TRANSFORMS = ("grad", "value_and_grad", "jacobian", "hessian", "jit", "vmap")
# As the IR prints them.
DTYPES = {"bool": np.dtype(bool)} | {
    f"{dtype.kind}{8 * dtype.itemsize}": dtype
    for dtype in map(np.dtype, "i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 c8 c16".split())
}


class UsageError(Exception):
    """A mistake in the command."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jitgrad: {message}\n")


def _value(node: ast.expr) -> Any:
    """A literal, in which a type stands for zeros of that type. Nothing is evaluated."""
    match node:
        case ast.Name(name) if name in DTYPES:
            return DTYPES[name].type(0)
        case ast.Subscript(ast.Name(name), shape) if name in DTYPES:
            return np.zeros(ast.literal_eval(shape), DTYPES[name])
        case ast.Tuple(items):
            return tuple(map(_value, items))
        case ast.List(items):
            return list(map(_value, items))
        case ast.Dict(keys, values):
            return {ast.literal_eval(key or ""): _value(value) for key, value in zip(keys, values, strict=True)}
    return ast.literal_eval(node)


def _example(text: str) -> Any:
    if text.endswith(".npy"):
        try:
            return np.load(text, allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise UsageError(f"cannot read an array of numbers from {text}: {error}") from error
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError) as error:
        advice = "give a type such as f64[100,3], a Python literal or a .npy file"
        raise UsageError(f"cannot read the argument {text!r}; {advice}") from error


def examples(texts: Iterable[str]) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = [], {}
    for text in texts:
        name, equals, value = text.partition("=")
        if equals and name.isidentifier():
            kwargs[name] = _example(value)
        else:
            args.append(_example(text))
    return args, kwargs


def _module(place: str) -> Any:
    if not place.endswith(".py"):
        return importlib.import_module(place)
    path = Path(place).absolute()
    if not path.is_file():
        raise UsageError(f"there is no file {place}")
    sys.path.insert(0, str(path.parent))  # As for a script, which can import its neighbours.
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module


def _function(target: str) -> Any:
    place, _, name = target.rpartition(":")
    if not (place and name):
        raise UsageError(f"{target!r} names no function; write file.py:function or package.module:function")
    module = _module(place)
    try:
        function = operator.attrgetter(name)(module)
    except AttributeError:
        function = None
    if not callable(function):
        raise UsageError(f"{place} has no function {name!r}")
    return function


def show(options: argparse.Namespace) -> Iterator[str]:
    args, kwargs = examples(options.args)
    function = _function(options.function)
    signature = signature_of(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"--args does not fit {options.function}{signature}: {error}") from error
    if inspect.ismethod(function) and isinstance(function.__func__, Function):  # Its `lower` would not be bound.
        args, function = [function.__self__, *args], function.__func__
    if options.transform or options.argnums or not isinstance(function, Function):
        if options.argnums and options.transform in ("jit", "vmap"):
            raise UsageError(f"--argnums has no meaning for {options.transform}")
        chosen = {"argnums": options.argnums} if options.argnums else {}
        function = getattr(jitgrad, options.transform or "grad")(function, **chosen)
    lowered = function.lower(*args, **kwargs)
    if options.html:
        for package in ("pygments", "graphviz"):  # Or the page would be plain text.
            require(package, extra="notebook")
        head = '<!DOCTYPE html><meta charset="utf-8"><meta name="color-scheme" content="light dark">'
        options.html.write_text(f"{head}<title>jitgrad</title>{lowered._repr_html_()}\n", encoding="utf-8")
    stages = options.stage or (() if options.html else STAGES[:4])
    for stage in stages:
        text = str(lowered.explain() if stage == "explain" else getattr(lowered, stage)).rstrip()
        yield f"# {stage}\n{text}\n" if len(stages) > 1 else text


def _installed(requirement: str) -> str:
    """Its package and that package's version. Other extras of jitgrad's are only named, as each has its own line."""
    if included := re.match(r"jitgrad\[.*?\]", requirement):
        return included[0]
    package = re.split(r"[^\w.-]", requirement)[0]
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} (missing)"


def environment(options: argparse.Namespace) -> Iterator[str]:
    triple, cpu, _ = processor.cpu()
    facts = {
        "jitgrad": f"{jitgrad.__version__} in {Path(jitgrad.__file__).parent}",
        "python": f"{platform.python_version()} on {platform.platform()}",
        "cpu": f"{cpu} ({triple})",
        "threads": machine.thread_count(),
        "cache": cache.folder(),
        "dot": shutil.which("dot") or "(missing)",
    }
    yield from (f"{name:<16}{fact}" for name, fact in facts.items())
    groups = defaultdict(list)
    for requirement in metadata.requires("jitgrad") or ():
        extra = re.search(r'extra == "(.+?)"', requirement)
        groups[f"extra {extra[1]}" if extra else "requires"].append(_installed(requirement))
    yield from (f"{group:<15} {', '.join(packages)}" for group, packages in groups.items())


def _summary(entries: Sequence[cache.Entry]) -> str:
    count = "1 entry" if len(entries) == 1 else f"{len(entries):,} entries"
    return f"{count}, {sum(entry.size for entry in entries) / 2**20:.1f} MB"


def list_cache(options: argparse.Namespace) -> Iterator[str]:
    if entries := cache.entries():
        yield f"{'key':<12}  {'size':>9}  {'last use':<16}  function"
    for entry in entries:
        last_use = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_use))
        yield f"{entry.path.name[:12]}  {entry.size / 2**10:6,.0f} KB  {last_use}  {entry.label() or '-'}"
    yield f"{_summary(entries)} of {cache.SIZE_LIMIT // 2**20} MB, in {cache.folder()}"


def clear_cache(options: argparse.Namespace) -> Iterator[str]:
    yield f"removed {_summary(cache.evict(0))}, from {cache.folder()}"


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="python -m jitgrad", description="Inspect jitgrad's stages, environment and cache.")
    commands = top.add_subparsers(required=True)

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(run=run)
        return added

    option = command("show", show, "print the stages of a function, without running it").add_argument
    option("function", help="file.py:function or package.module:function")
    option("--args", nargs="*", default=[], metavar="ARG", help="f64[100,3], a literal, a .npy file, or name=ARG")
    option("--transform", choices=TRANSFORMS, help="applied first; for a plain function the default is grad")
    option("--argnums", nargs="+", type=int, metavar="N", help="the arguments to differentiate; the default is 0")
    option("--stage", nargs="+", action="extend", choices=STAGES, metavar="STAGE", help=", ".join(STAGES))
    option("--html", type=Path, metavar="FILE", help="write the notebook's view to a file")
    command("env", environment, "print the versions, CPU, threads, cache folder and extras")
    command("cache", list_cache, "list the compiled kernels on disk")
    command("clear-cache", clear_cache, "remove the compiled kernels, and no other files")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    options = parser().parse_args(argv)
    try:
        for line in options.run(options):
            print(line)
    except Exception as error:  # Importing and tracing the user's code can raise anything.
        kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
        lines = [*str(error).splitlines(), *getattr(error, "__notes__", ())]
        print(f"jitgrad: {kind}{' | '.join(map(str.strip, lines))}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly when piped into `head`.
    sys.exit(main())
