"""The program that calls a user's tool inside the sandbox. It is sent there as text, and needs only Python itself."""

import contextlib
import importlib.util
import json
import operator
import os
import pickle
import sys
from typing import Any

CALL, RESULT = ".catherd-call", ".catherd-result"
CODE, PACKAGE, PROXY = "/team", "/catherd", "/proxy.sock"


def open_proxy() -> None:
    """There is no network here, only a socket to the proxy outside. Give it the port that HTTP clients expect."""
    import socket
    import threading

    def pump(source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def serve() -> None:
        while True:
            inner, outer = listener.accept()[0], socket.socket(socket.AF_UNIX)
            outer.connect(PROXY)
            for ends in ((inner, outer), (outer, inner)):
                threading.Thread(target=pump, args=ends, daemon=True).start()

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=serve, daemon=True).start()
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        os.environ[name] = f"http://127.0.0.1:{listener.getsockname()[1]}"


def load(name: str, file: str) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def as_json(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, serialize_unknown=True)


def main() -> None:
    sys.path.insert(0, CODE)
    catherd = load("catherd", f"{PACKAGE}/__init__.py")
    from catherd.spec.errors import NotDone, describe

    # Here the decorator has nothing to do, and without it the rest of catherd need not be imported.
    catherd.tool = lambda function=None, **_: function or (lambda decorated: decorated)
    catherd.NotDone = NotDone
    started = False
    try:
        with open(CALL, "rb") as file:
            module, path, name = pickle.load(file)  # noqa: S301  written by catherd itself
            found = load("__script__", f"{CODE}/{path}") if module == "__main__" else importlib.import_module(module)
            sys.modules[module] = found
            keywords = pickle.load(file)  # noqa: S301
        os.unlink(CALL)
        function = operator.attrgetter(name)(found)
        if os.path.exists(PROXY):
            open_proxy()
        started = True
        result = function(**keywords)
        if hasattr(result, "__await__"):
            import asyncio

            result = asyncio.run(result)
        reply = json.dumps({"result": result}, default=as_json)
    except Exception as error:
        is_own = isinstance(error, NotDone)
        reply = json.dumps(
            {"not_done" if is_own or not started else "error": str(error) if is_own else describe(error)}
        )
    with open(RESULT, "w") as out:
        out.write(reply)


if __name__ == "__main__":
    main()
