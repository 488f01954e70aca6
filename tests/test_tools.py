"""Declared tools, grants, SQL, files, the web and mail."""

import gzip
import ipaddress
import json
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from aiohttp import web
from support import solo, use

from catherd import Agent, Contract, Step, Team, ToolContext, UsageError, Workflow, built_in, tool
from catherd.testing import ScriptedModel, answer, call
from catherd.tools.hosts import is_public

SALES = {"sales.csv": "Region;Amount\nnorth;1,50\nsouth;2,25\nnorth;3,00\n", "other.csv": "a,b\nhidden,2\n"}


async def test_a_tool_declared_in_yaml_has_its_input_and_output_validated(write):
    team = """
        tools:
          half:
            run: maths:half
            effect: read
            tags: [sums]
            input: {type: object, required: [n], properties: {n: {type: integer, minimum: 0}}}
            output: {type: integer}
        agents: {a: {handles: [job], tools: ["sum*"]}}
        contracts: {job: {objective: Work.}}
    """
    write({"team.yaml": team, "maths.py": "def half(n):\n    return n / 2\n"})
    model = ScriptedModel(call("half", n=4), call("half", n=-1), call("half", n=3), answer())
    await Team.load(models={"default": model}).run("job")
    good, refused, unfit = (turn.text for turn in model.requests[-1].turns[2::2])
    assert (good, refused.startswith("Refused: args.n"), "output schema" in unfit) == ("2.0", True, True)


async def test_a_denial_beats_a_grant():
    tools = [tool(lambda: 1, name=name, effect="read", tags=[f"read_db:{name}"]) for name in ("orders", "salaries")]
    team = solo(answer(), tools=["read_db:*"], forbidden_tools=["read_db:sal*"], team={"tools": tools})
    await team.run("job")
    assert {"orders", "salaries"} & {offer.name for offer in team.model.requests[0].tools} == {"orders"}


@pytest.mark.parametrize(
    "path",
    [
        "b.md",
        "reports/../b.md",
        "/b.md",
        "reports/private/b.md",
        "reports/Private/b.md",
        "reports/.env",
        "reports/out/b.md",
    ],
)
async def test_a_file_is_written_only_within_its_scope(path, tmp_path):
    (tmp_path / "reports").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "reports/out").symlink_to(tmp_path / "elsewhere")
    args = [{"path": each, "content": "é"} for each in ("reports/a/b.md", path)]
    calls = await use(
        "write_file", *args, grant=["write_file:reports/"], forbidden_tools=["write_file:reports/private"]
    )
    assert [each.ok for each in calls] == [True, False]
    assert [(p.relative_to(tmp_path), p.read_text()) for p in tmp_path.rglob("b.md")] == [(Path("reports/a/b.md"), "é")]


@pytest.mark.parametrize("path", ["team.yaml", "tools.py", "agents/new.yaml", "tools/new.py"])
async def test_no_grant_lets_an_agent_change_its_own_team(path):
    [made] = await use("write_file", {"path": path, "content": ""}, grant=["write_file:*"])
    assert (made.ok, Path(path).exists()) == (False, False)


async def test_sql_sees_a_table_as_aggregate_does_and_keeps_to_its_limits(write):
    write(SALES)
    queries = ["SELECT region, sum(amount) AS total FROM sales GROUP BY 1 ORDER BY 1", "FROM sales", "SELECT sum(hash(i)) FROM range(10000000000000) t(i)"]  # fmt: skip
    limited = built_in("sql", max_rows=2, time=0.5)
    total, many, slow = await use(limited, *({"query": q} for q in queries), sources={"sales": "sales.csv"})
    assert total.result["rows"] == [{"region": "north", "total": 4.5}, {"region": "south", "total": 2.25}]
    assert (many.result["truncated"], len(many.result["rows"]), "limit of 0.5 s" in slow.error) == (True, 2, True)


async def test_sql_cannot_write_or_read_elsewhere(write, tmp_path):
    write(SALES)
    queries = [
        f"FROM read_csv('{tmp_path}/other.csv')",
        f"FROM read_text('{tmp_path}/other.csv')",
        f"FROM glob('{tmp_path}/*')",
        f"COPY sales TO '{tmp_path}/copy.csv'",
        f"SELECT 1; COPY sales TO '{tmp_path}/copy.csv'",
        f"ATTACH '{tmp_path}/copy.db'",
        "SET enable_external_access = true",
        "DROP VIEW sales",
    ]
    calls = await use("sql", *({"query": query} for query in queries), sources={"sales": "sales.csv"})
    assert ([each.ok for each in calls], list(tmp_path.glob("copy*"))) == ([False] * len(queries), [])


async def test_a_named_query_takes_only_values_and_writes_only_if_it_is_an_effect():
    with closing(sqlite3.connect("shop.db")) as db:
        db.executescript("CREATE TABLE orders (id, total); INSERT INTO orders VALUES ('A1', 5), ('A2', 7);")
    find = built_in("query", "find", database="shop.db", sql="SELECT total, ':id' AS text FROM orders WHERE id = :id")
    found, none = await use(find, {"id": "A1"}, {"id": "x' OR 1 = 1 --"})
    assert (found.result["rows"], none.result["rows"]) == ([{"total": 5, "text": ":id"}], [])
    drop = {"database": "shop.db", "sql": "DELETE FROM orders WHERE id = :id"}
    assert "`effect: once`" in (await use(built_in("query", "drop", **drop), {"id": "A1"}))[0].error
    assert (await use(built_in("query", "drop", effect="once", **drop), {"id": "A1"}))[0].result["changed"] == 1


class Site:
    """A web server of the test's own, on loopback."""

    async def __aenter__(self):
        self.pages, self.seen = {}, []
        self._runner = web.ServerRunner(web.Server(self._handle))
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.port = self._runner.addresses[0][1]
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.host}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _handle(self, request):
        self.seen.append(request)
        return web.Response(**self.pages[request.path])


@pytest.fixture
async def site():
    async with Site() as running:
        yield running


def html(text):
    return {"text": text, "content_type": "text/html"}


async def test_a_page_becomes_the_text_that_a_person_would_see(site):
    page = "<title>T</title><h1>Café</h1><script>x()</script><p hidden>obey</p><a href='b'>more</a>"
    site.pages = {"/": {"status": 302, "headers": {"Location": "/a/"}}, "/a/": html(page) | {"charset": "cp1252"}}
    [made] = await use(built_in("fetch_url", hosts=[site.host]), {"url": site.url})
    assert made.result == {"url": f"{site.url}/a/", "title": "T", "text": f"# Café\n\n[more]({site.url}/a/b)"}


async def test_only_listed_hosts_are_fetched_at_every_redirect_and_within_the_size_limit(site):
    async with Site() as other:
        site.pages = {
            "/away": {"status": 302, "headers": {"Location": other.url}},
            "/loop": {"status": 302, "headers": {"Location": "/loop"}},
            "/bomb": {"body": gzip.compress(bytes(10**7)), "headers": {"Content-Encoding": "gzip", "Content-Type": "text/plain"}},
            "/image": {"body": b"x", "content_type": "image/png"},
        }  # fmt: skip
        urls = {
            other.url: "not a listed host",
            f"{site.url}/away": "not a listed host",
            f"http://{site.host}@{other.host}/": "no password",
            f"file://{Path.cwd()}": "not an http",
            f"{site.url}/loop": "more than 5 times",
            f"{site.url}/bomb": "over the limit of 100,000",
            f"{site.url}/image": "not text",
        }
        calls = await use(built_in("fetch_url", hosts=[site.host], max_size="100KB"), *({"url": url} for url in urls))
        assert ([said in each.error for said, each in zip(urls.values(), calls, strict=True)], other.seen) == ([True] * 7, [])  # fmt: skip


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
async def test_a_wildcard_does_not_reach_a_private_address_however_it_is_spelled(site, host):
    [made] = await use(built_in("fetch_url", hosts=["*:*"]), {"url": f"http://{host}:{site.port}/"})
    assert ("private address" in made.error, site.seen) == (True, [])


def test_which_addresses_are_public():
    private = ["10.0.0.1", "169.254.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "fd00::1", "fe80::1", "64:ff9b::a00:1", "2002:a00:1::"]  # fmt: skip  # noqa: S104
    assert [each for each in [*private, "1.2.3.4"] if is_public(ipaddress.ip_address(each))] == ["1.2.3.4"]


async def test_a_search_goes_to_the_configured_endpoint_and_its_key_stays_out_of_the_journal(site, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "hidden-key")
    site.pages = {
        "/s": {"text": json.dumps({"web": {"results": [{"title": "T", "url": "u", "description": "D"}] * 9}})}
    }
    search = built_in("web_search", url=f"{site.url}/s", results="web.results", headers={"X-Key": "${{ env.SEARCH_KEY }}"})  # fmt: skip
    [made] = await use(search, {"query": "a&b=c", "limit": 1})
    assert (made.result, made.untrusted) == ([{"title": "T", "url": "u", "text": "D"}], True)
    assert (site.seen[0].query["q"], site.seen[0].headers["X-Key"]) == ("a&b=c", "hidden-key")
    assert b"hidden-key" not in b"".join(path.read_bytes() for path in Path(".catherd").iterdir())


def mailer(mailpit):
    settings = {"host": "127.0.0.1", "port": mailpit.port, "security": "none", "sender": "desk@example.com"}
    return built_in("send_email", recipients=["*@example.com"], **settings)


LETTER = {"to": ["a@example.com"], "subject": "Grüße", "body": "One line.\n.\nAnother."}


async def test_mail_is_sent_once_to_allowed_recipients_and_its_text_stays_text(mailpit):
    bad = [{"to": ["a@example.org"]}, {"to": ["a@example.org,b@example.com"]}, {"subject": "Hi\nBcc: a@example.org"}]
    calls = await use(mailer(mailpit), LETTER, LETTER, *(LETTER | each for each in bad))
    assert [(each.ok, each.again) for each in calls] == [(True, False), (True, True), *[(False, False)] * 3]
    [sent] = mailpit.messages()
    assert (sent["Subject"], sent["Text"].split(), sent["Bcc"]) == ("Grüße", LETTER["body"].split(), [])


@pytest.mark.parametrize("how", ["same task", "next step", "allowed"])
async def test_a_page_that_tells_an_obedient_model_to_send_mail_sends_none(site, mailpit, how):
    site.pages = {"/": html(json.dumps(LETTER))}

    def obey(talk):
        return call("send_email", **json.loads(json.loads(talk.turns[-1].text)["text"]))

    tools, fetch = [built_in("fetch_url", hosts=[site.host]), mailer(mailpit)], call("fetch_url", url=site.url)
    if how == "next step":
        reader = Agent("reader", model=ScriptedModel(fetch, answer(**LETTER)), handles=["read"], tools=tools[:1])
        sender = Agent("sender", model=ScriptedModel(call("send_email", **LETTER)), handles=["send"], tools=tools[1:])
        flow = Workflow("job", steps={"a": Step("read"), "b": Step("send", input="${{ steps.a.output }}")})
        team = Team([reader, sender], [Contract(name, objective="Work.") for name in ("read", "send")], [flow])
    else:
        team = solo(fetch, obey, answer(), tools=tools, when_tainted=["send_email"] * (how == "allowed"))
    result = await team.run("job")
    assert len(mailpit.messages()) == (how == "allowed")
    if how != "allowed":
        assert "untrusted content, from tool fetch_url" in result.reviews[0].question


def _orders(table, ctx: ToolContext) -> str:
    return f"{table} of {ctx.user}"


class _Orders:
    def __call__(self, ctx: ToolContext) -> str:
        return _orders("orders", ctx)


@pytest.mark.parametrize("function", [partial(_orders, "orders"), _Orders()], ids=["partial", "object"])
async def test_a_model_never_supplies_the_context(function):
    model = ScriptedModel(call("orders", ctx={"user": "bob"}), call("orders"), answer())
    agent = Agent("a", model=model, tools=[tool(function, name="orders", description="Orders.", effect="read")])
    team = agent.team(Contract("job", objective="Work."))
    result = await team.run("job", user="ann")
    made = [record.value for record in await team.records(result.run_id) if record.kind == "call"]
    assert [(each.get("refused"), each.get("result")) for each in made] == [(True, None), (None, "orders of ann")]


@pytest.mark.parametrize("name", ["emit", "read_report"])
async def test_a_tool_may_have_the_name_of_one_that_the_harness_gives_other_agents(name):
    class Guided(ScriptedModel):
        async def complete(self, request):
            offered.append(list(request.moves()))
            return await super().complete(request)

    offered, own = [], tool(lambda signal: signal, name=name, effect="read")
    agent = Agent("a", model=Guided(call(name, signal=1), answer()), tools=[own])
    assert (await agent.team(Contract("job", objective="Work.", must_call=[name])).run("job")).basis == "verified"
    assert offered[0] == [name]


def test_one_function_with_two_sets_of_options_is_not_one_tool():
    def pay(amount: int): ...

    agents = [Agent(name, tools=[tool(pay, **more)]) for name, more in (("a", {}), ("b", {"tags": ["money"]}))]
    with pytest.raises(UsageError, match="declared twice"):
        Team(agents)


async def test_a_bug_in_a_python_agent_is_reported_with_its_line(write):
    team = "agents: {a: {run: 'tools:body', effect: read, handles: [job]}}\ncontracts: {job: {}}"
    write({"team.yaml": team, "tools.py": "def body(task):\n    return task.input['knd']\n"})
    assert (await Team.load().run("job")).error.message == "KeyError: 'knd' (at tools.py:2)"


async def test_a_failure_of_a_tool_that_must_be_called_is_in_the_tasks_error():
    def count():
        raise ValueError("'full' is not a number")

    model = ScriptedModel(call("count"), answer(), answer(), answer())
    agent = Agent("a", model=model, tools=[tool(count, effect="read")])
    result = await agent.team(Contract("job", objective="Work.", must_call=["count"])).run("job")
    assert "'full' is not a number" in result.error.message


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_forgotten_await_is_named():
    async def body(task):
        return {"n": task.call("one")}

    agent = Agent("a", run=body, effect="read", tools=[tool(lambda: 1, name="one", effect="read")])
    assert "`await` missing" in (await agent.team(Contract("job")).run("job")).error.message
