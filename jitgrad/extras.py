"""Import what only an extra installs."""

import importlib
from typing import Any


def advice(extra: str) -> str:
    return f'Install jitgrad with its `{extra}` extra: in a clone, pip install ".[{extra}]".'


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"`{error.name}` is not installed. {advice(extra)}", name=error.name) from error
