"""A refund desk, and a real `catherd serve` around it."""

import re
import subprocess
import time

import httpx
from support import CATHERD, Witness

TOOLS = '''
import asyncio
from pathlib import Path
from catherd import tool

def witness(line):
    with open(Path(__file__).with_name("witness.txt"), "a") as file:
        file.write(line + "\\n")

def take_back(args, result):
    witness(f"taken back {args['order']} {args['amount']:g}")

@tool(approval="args.amount > 100", undo=take_back)
def refund(order: str, amount: float) -> dict:
    """Pay an amount back."""
    witness(f"paid {order} {amount:g}")
    return {"paid": amount}

async def price(task):
    while task.input.get("held") and not Path(__file__).with_name("go").exists():
        await asyncio.sleep(0.02)
    return {"amount": task.input["amount"]}

async def pay(task):
    return await task.call(refund, **task.input)

async def tell(task):
    return {"message": f"We have paid you {task.input['paid']:g}."}

async def stuck(task):
    raise RuntimeError("the ledger is locked")
'''

TEAM = """
models: {default: {provider: openai-compatible, base_url: "${{ env.MODEL_URL }}", name: m, price: {input: 1, output: 4}}}
sources: {notes: notes.txt}
access:
  roles:
    clerk: {workflows: [refund_desk]}
    narrow: {contracts: ["*"], workflows: ["*"], agents: [pricer], reviews: [approval], sees: all, topics: ["*"]}
agents:
  pricer: {run: "tools:price", effect: read, handles: [price]}
  analyst: {instructions: You read customers' complaints., handles: [assess]}
  cashier: {run: "tools:pay", effect: read, handles: [pay], tools: [refund]}
  writer: {run: "tools:tell", effect: read, handles: [tell]}
  reader: {instructions: You read notes., handles: [read], tools: [read_file], sources: [notes]}
  keeper: {run: "tools:stuck", effect: read, handles: [book]}
contracts:
  request:
    input:
      type: object
      required: [order, amount]
      properties:
        order: {type: string, description: The order's number.}
        amount: {type: number, minimum: 0}
        complaint: {type: string, maxLength: 2000, default: ""}
        held: {type: boolean}
    output: {type: object, required: [message], properties: {message: {type: string}, cause: {type: string}}}
  price:
    output: {type: object, required: [amount], properties: {amount: {type: number}}}
  assess:
    objective: Say what kind of complaint this is.
    output: {type: object, required: [cause], properties: {cause: {enum: [damaged, late, other]}}}
  pay: {must_call: [refund]}
  tell: {on: [refund.paid]}
  read: {objective: Read the notes.}
  book:
    output: {type: object, required: [entry], properties: {entry: {type: integer}}}
    recovery: {escalate: true}
workflows:
  refund_desk:
    handles: [request]
    steps:
      price: {contract: price, input: "${{ input }}"}
      assess: {contract: assess, input: {complaint: "${{ input.complaint }}"}}
      pay: {contract: pay, needs: [assess], input: {order: "${{ input.order }}", amount: "${{ steps.price.output.amount }}"}}
      tell: {contract: tell, input: "${{ steps.pay.output }}"}
    output: {message: "${{ steps.tell.output.message }}", cause: "${{ steps.assess.output.cause }}"}
"""

DESK = {"team.yaml": TEAM, "tools.py": TOOLS, "notes.txt": "The team's own notes."}


class Served:
    """`catherd serve` in a process of its own, on a free port."""

    def __init__(self, folder, *options, key=None):
        self.folder, self.witness = folder, Witness(folder / "witness.txt")
        self.errors = folder / f"errors-{time.time_ns()}.log"
        command = [*CATHERD, "serve", "--team", folder, "--port", "0", *map(str, options)]
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
        self.said = ""
        while "Serving on" not in self.said:
            line = self.process.stdout.readline()
            assert line, self.errors.read_text()
            self.said += line
        self.url = re.search(r"Serving on ([^\s;]+)", self.said)[1]
        self.key = key or re.search(r"#(chd_\S+)", self.said)[1]
        self.admin = self.client(self.key)

    def client(self, key=None):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False)  # noqa: S501

    def new_key(self, user, role, **more):
        return (
            self.admin.post("/v1/keys", json={"user": user, "role": role, **more}).raise_for_status().json()["secret"]
        )

    def as_user(self, user, role, **more):
        return self.client(self.new_key(user, role, **more))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
            self.process.stdout.close()
        assert "Traceback" not in self.errors.read_text(), self.errors.read_text()


def start(client, name="refund_desk", wait=60, headers=None, **input):
    input = {"order": "A1", "amount": 40} | input if name == "refund_desk" else input
    return client.post("/v1/runs", params={"wait": wait}, json={"name": name, "input": input}, headers=headers)


def sign_in(client, key):
    """Give the client a console's cookie, and return the token that its forms need."""
    assert client.post("/sign-in", data={"key": key}).status_code == 303
    return re.search(r'name="token" value="(\w+)"', client.get("/").text)[1]
