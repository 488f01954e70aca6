"""Approval conditions and the ledger judge a call by what its function will get."""

import datetime
import uuid
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, SecretStr, field_validator
from support import solo

from catherd import UsageError, tool
from catherd.testing import answer, call


class Payment(BaseModel):
    order: str
    reference: str = Field(default_factory=lambda: uuid.uuid4().hex)

    @field_validator("order")
    @classmethod
    def _upper(cls, order):
        return order.upper()


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        (Payment, {"order": "A1"}, {"order": "a1"}),
        (Decimal, "1.50", 1.5),
        (set[str], ["a", "b", "c"], ["c", "b", "a"]),
        (uuid.UUID, "0" * 7 + "a-0000-0000-0000-" + "0" * 12, "0" * 7 + "A-0000-0000-0000-" + "0" * 12),
        (datetime.date, "2020-01-02", "2020-01-02"),
    ],
)
async def test_two_spellings_of_one_call_are_one_effect(kind, first, second):
    paid = []

    def pay(what: kind) -> None:
        paid.append(what)

    result = await solo(call("pay", what=first), call("pay", what=second), answer(), tools=[tool(pay)]).run("job")
    assert (result.status, len(paid)) == ("succeeded", 1)


async def test_secrets_that_differ_are_two_calls_and_arrive_whole():
    seen = []

    def set_password(password: SecretStr) -> None:
        seen.append(password.get_secret_value())

    script = [call("set_password", password="one"), call("set_password", password="two"), answer()]
    await solo(*script, tools=[tool(set_password)]).run("job")
    assert seen == ["one", "two"]


@pytest.mark.parametrize(("amount", "status"), [("500", "waiting"), ("5", "succeeded")])
async def test_a_condition_sees_a_decimal_as_a_number(amount, status):
    def pay(amount: Decimal) -> None: ...

    team = solo(call("pay", amount=amount), answer(), tools=[tool(pay, approval="args.amount > 100")])
    assert (await team.run("job")).status == status


async def test_a_condition_sees_what_a_validator_made():
    def pay(payment: Payment) -> None: ...

    guarded = tool(pay, approval="args.payment.order == 'VIP'")
    assert (await solo(call("pay", payment={"order": "vip"}), answer(), tools=[guarded]).run("job")).status == "waiting"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"approval": lambda args: False}, "expressions over the arguments"),
        ({"key": ["order"]}, "expressions over the arguments"),
        ({"undo": lambda args: None}, r"takes \(args, result\)"),
        ({"reconcile": "find"}, r"takes \(args\)"),
    ],
)
def test_an_option_that_could_never_work_is_refused_at_once(options, message):
    with pytest.raises(UsageError, match=message):
        tool(lambda order: None, name="pay", **options)
