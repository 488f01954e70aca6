"""A Chat Completions server that answers at once, so that a benchmark measures its client.

Its answers form a chain, and only a client that makes every call arrives at the right value: the researcher is told
to call `lookup` on each result in turn, the analyst doubles the last one, and the writer adds 7.
The first part of the path is the latency in milliseconds: `/200/v1/chat/completions`.
"""

import asyncio
import re
import subprocess
import sys
from contextlib import contextmanager
from itertools import count

import httptools
import uvloop
from msgspec import json

IDS = count()


@contextmanager
def serving():
    """The address of a server in a process of its own."""
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def said(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def calling(name, arguments):
    function = {"name": name, "arguments": json.encode(arguments).decode()}
    return {
        "content": None,
        "tool_calls": [{"index": 0, "id": f"call_{next(IDS):024}", "type": "function", "function": function}],
    }


def move(request):
    opening = "\n".join(
        said(each) for each in request["messages"][:3] if each["role"] in ("system", "developer", "user")
    )
    if start := re.search(r"Start at (\d+) and stop at (\d+)", opening):
        last = request["messages"][-1]
        value = int(re.search(r"\d+", said(last))[0] if last["role"] == "tool" else start[1])
        if value < int(start[2]):
            return calling("lookup", {"x": value})
    else:
        value = int(re.findall(r"value\W+(\d+)", opening)[-1])
        value = value + 7 if "You write" in opening else value * 2
    answer = {"summary": "The figure was looked up, and agrees with its source.", "value": value, "tags": ["a", "b"]}
    for offer in request.get("tools") or ():
        if "value" in offer["function"].get("parameters", {}).get("properties", {}):
            return calling(offer["function"]["name"], answer)
    return {"content": json.encode(answer).decode()}


def reply(body):
    """The content type and the body of the answer to a request."""
    request = json.decode(body)
    message = {"role": "assistant", **move(request)}
    head = {"id": "chatcmpl-0", "object": "chat.completion", "created": 0, "model": request["model"]}
    usage = {"prompt_tokens": len(body) // 4, "completion_tokens": 20, "total_tokens": len(body) // 4 + 20}
    choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    if not request.get("stream"):
        return b"application/json", json.encode(head | {"choices": [choice | {"message": message}], "usage": usage})
    events = [head | {"choices": [{"index": 0, "delta": delta}]} for delta in pieces(message)]
    events += [head | {"choices": [choice | {"delta": {}}]}, head | {"choices": [], "usage": usage}]
    return b"text/event-stream", b"".join(b"data: %b\n\n" % json.encode(each) for each in events) + b"data: [DONE]\n\n"


def pieces(message):
    """A message as deltas of about a token each."""
    call = message.get("tool_calls", [None])[0]
    text = call["function"]["arguments"] if call else message["content"]
    if call:
        yield {"tool_calls": [call | {"function": call["function"] | {"arguments": ""}}]}
    for piece in re.findall(".{1,4}", text):
        yield {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]} if call else {"content": piece}


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.latency, self.chunks = int(url.split(b"/")[1]) / 1000, []

    def on_body(self, chunk):
        self.chunks.append(chunk)

    def on_message_complete(self):
        kind, body = reply(b"".join(self.chunks))
        whole = b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nContent-Length: %d\r\n\r\n%b" % (kind, len(body), body)
        if self.latency:
            asyncio.get_running_loop().call_later(self.latency, self.send, whole)
        else:
            self.send(whole)

    def send(self, data):
        if not self.transport.is_closing():
            self.transport.write(data)


async def main():
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=16384)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main())
