"""A shop in miniature. Its books are a file with one line for each thing that really happened."""

import json
from pathlib import Path

from catherd import AgentTask, NotDone, ToolContext, tool

ORDERS = {
    "A1": {"total": 40.0, "days": 3, "email": "a1@example.com"},
    "A2": {"total": 250.0, "days": 10, "email": "a2@example.com"},
    "A3": {"total": 25.0, "days": 5, "email": "not an address"},
    "A4": {"total": 60.0, "days": 90, "email": "a4@example.com"},
}


class Books:
    def __init__(self, path: str) -> None:
        self.path = Path(__file__).parent / path
        self.path.parent.mkdir(exist_ok=True)
        self.path.touch()

    def write(self, **entry: object) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def find(self, key: str) -> dict | None:
        return next(
            (entry for entry in map(json.loads, self.path.read_text().splitlines()) if entry["key"] == key), None
        )


@tool(effect="read")
def find_order(order: str) -> dict | None:
    """Look up an order."""
    return ORDERS.get(order)


def was_paid(args: dict, context: ToolContext) -> dict | None:
    """After a crash, the books know whether the payment went out."""
    entry = context.resources["books"].find(context.idempotency_key)
    return entry and {"receipt": entry["key"][:8], "amount": entry["amount"]}


def take_back(args: dict, result: object, context: ToolContext) -> None:
    context.resources["books"].write(what="taken back", key=context.idempotency_key, **args)


@tool(effect="once", key="args.order", approval="args.amount > 100", reconcile=was_paid, undo=take_back)
def refund(order: str, amount: float, context: ToolContext) -> dict:
    """Pay an amount back."""
    context.resources["books"].write(what="paid", key=context.idempotency_key, order=order, amount=amount)
    return {"receipt": context.idempotency_key[:8], "amount": amount}


def triage(task: AgentTask) -> dict:
    order = task.call(find_order, order=task.input["order"])
    if order is None or order["days"] > 30:
        return {"eligible": False, "why": "there is no such order" if order is None else "it is over 30 days old"}
    return {"eligible": True, "why": "it is within 30 days", "total": order["total"], "email": order["email"]}


def send_receipt(task: AgentTask) -> dict:
    if "@" not in task.input["email"]:
        raise NotDone("the customer has no e-mail address")
    task.resources["books"].write(what="told", key=task.idempotency_key, **task.input)
    return {"told": task.input["email"]}
