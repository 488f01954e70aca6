"""What the tests share."""

import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from catherd import Agent, Contract, Team
from catherd.harness.messages import Call
from catherd.testing import ScriptedModel, answer, call

ROOT = Path(__file__).parent.parent
CATHERD = [sys.executable, "-m", "catherd"]
HOSTED = 'models: {default: {provider: openai-compatible, base_url: "${{ env.MODEL_URL }}", name: m}}\n'


def solo(*script, tools=(), sources=None, agent=None, team=None, **contract):
    """A team of one scripted agent with the contract `job`. The model is `team.model`."""
    model = ScriptedModel(*script)
    worker = Agent("worker", handles=["job"], tools=tools, sources=list(sources or ()), **(agent or {}))
    job = Contract("job", objective="Do the job.", **contract)
    made = Team([worker], [job], sources=sources, **{"models": {"default": model}, **(team or {})})
    made.model = model
    return made


def heard(team):
    """The last thing that the model was told."""
    return team.model.requests[-1].turns[-1].text


def cli(*args, **options):
    done = subprocess.run(
        [*CATHERD, *map(str, args)], capture_output=True, encoding="utf-8", timeout=300, check=False, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def cli_json(*args, status=0):
    done = cli(*args, "--json")
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


def until(condition, seconds=30):
    give_up = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.01)
    return found


class Witness:
    """A file with a line for each thing that really happened, in whichever process."""

    def __init__(self, path="witness.txt"):
        self.path = Path(path).resolve()

    def add(self, line):
        with self.path.open("a") as file:
            file.write(f"{line}\n")

    @property
    def lines(self):
        return self.path.read_text().splitlines() if self.path.exists() else []

    def take(self):
        lines = self.lines
        self.path.unlink(missing_ok=True)
        return lines


def completion(content=None, usage=(10, 5), **calls):
    """A Chat Completions reply, with a call for each keyword."""
    tool_calls = [
        {"id": f"c_{n}", "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
        for n, a in calls.items()
    ]
    message = {"role": "assistant", "content": content, **({"tool_calls": tool_calls} if calls else {})}
    return {
        "choices": [{"message": message, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": usage[0], "completion_tokens": usage[1]},
    }


class ModelServer(ThreadingHTTPServer):
    """Answers with `script`: a list by turn, or a function of the request. A reply may be (status, body, headers)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.script, self.requests, self.headers = f"http://127.0.0.1:{self.server_port}/v1", [], [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # tests kill their clients
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request, script = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.server.script
        self.server.requests.append(request)
        self.server.headers.append(self.headers)
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        reply = script(request) if callable(script) else script[min(turn, len(script) - 1)]
        status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"content-type": "application/json", "content-length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


async def use(tool, *args, sources=None, grant=None, team=None, **contract):
    """Call one tool through the gate, once for each of `args`, and give the calls as they were journaled."""
    name = getattr(tool, "name", tool)
    made = solo(*(call(name, **each) for each in args), answer(), tools=grant or [tool], sources=sources, team=team, **contract)  # fmt: skip
    result = await made.run("job")
    return [record.read(Call) for record in await made.records(result.run_id) if record.kind == "call"]
