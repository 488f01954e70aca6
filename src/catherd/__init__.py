"""catherd runs teams of LLM agents under contracts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from catherd.api import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `catherd --help` imports none of it.
    if name == "__all__" or name[:1].isupper() or name in ("tool", "built_in", "mcp_tools"):
        return getattr(import_module("catherd.api"), name)
    raise AttributeError(f"module 'catherd' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]
