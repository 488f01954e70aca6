"""The one reader of streamed replies: server-sent events, or a JSON value to a line."""

import re
from collections.abc import Iterator

_BREAK = re.compile(rb"\r\n|\r|\n")  # as text, U+2028 and others would break lines too
_BOM = b"\xef\xbb\xbf"


class Events:
    """Takes bytes, cut anywhere, and gives the data of each whole event."""

    def __init__(self) -> None:
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        start = int(self._after_cr and chunk.startswith(b"\n"))
        self._after_cr = chunk.endswith(b"\r") if chunk else self._after_cr
        *ended, rest = _BREAK.split(chunk[start:])
        for piece in ended:
            line, self._line = b"".join([*self._line, piece]).removeprefix(_BOM), []
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif line.startswith(b"{"):
                yield line
            elif line.startswith(b"error:"):  # llama-server's own field
                yield b'{"error":' + line[6:] + b"}"
            elif not line and self._data:
                data, self._data = b"\n".join(self._data), []
                if data:
                    yield data
        self._line.append(rest)

    def end(self) -> Iterator[bytes]:
        """Some servers close without the last line break."""
        return self.feed(b"\n\n\n")
