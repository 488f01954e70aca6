"""Models in service: their names, fallbacks, limits, prices and secrets."""

import asyncio
import logging
import random
import time

import pytest
from providers import KEY, Raw, Say, final, hang
from support import cli, cli_json

from catherd import Agent, Contract, Reply, Team, ToolCall, UsageError, tool

JOB = Contract("job", objective="Work.")
TEAM = "agents: {clerk: {handles: [job]}}\ncontracts: {job: {objective: Work.}}\n"


def team(default, contract=JOB, **models):
    return Team([Agent("clerk", handles=["job"])], [contract], models={"default": default, **models})


@pytest.mark.parametrize(
    ("name", "variables", "path", "header"),
    [
        ("openai:m", ("OPENAI_BASE_URL", "OPENAI_API_KEY"), "/v1/responses", "authorization"),
        ("openai-chat:m", ("OPENAI_BASE_URL", "OPENAI_API_KEY"), "/v1/chat/completions", "authorization"),
        ("anthropic:m", ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"), "/v1/messages", "x-api-key"),
        ("azure:m", ("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY"), "/openai/v1/chat/completions", "api-key"),
        ("litellm:m", ("LITELLM_PROXY_API_BASE", "LITELLM_PROXY_API_KEY"), "/chat/completions", "authorization"),
        ("ollama:m:7b", ("OLLAMA_HOST", "OLLAMA_API_KEY"), "/api/chat", "authorization"),
    ],
)
async def test_a_name_and_the_usual_variables_are_enough(provider, write, name, variables, path, header):
    write({"team.yaml": TEAM, ".env": f"{variables[0]}={provider.url}\n{variables[1]}={KEY}\n"})
    provider.script = [final()]
    assert (await Team.load().run("job", model=name)).status == "succeeded"
    assert (provider.paths, provider.requests[0]["model"]) == ([path], name.partition(":")[2])
    assert provider.headers[0][header].removeprefix("Bearer ") == KEY


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("gemini:m", "GEMINI_API_KEY is not set"),
        ("deepseek:m", "DEEPSEEK_API_KEY is not set"),
        ("qwen:m", "DASHSCOPE_API_KEY is not set"),
        ("openrouter:m", "OPENROUTER_API_KEY is not set"),
        ("antropic:m", "did you mean 'anthropic'"),
        ("vllm", "needs the `name` of a model"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_before_the_run(write, name, said):
    write({"team.yaml": TEAM})
    done = cli("run", "job", "--model", name)
    assert (done.returncode, said in done.stderr, cli_json("runs")) == (2, True, [])


async def test_a_users_own_provider_is_one_small_class(write):
    own = """
        from catherd import Reply, ToolCall

        class Echo:
            def __init__(self, settings):
                self.name = settings.name

            async def complete(self, request):
                return Reply(calls=[ToolCall("final_answer", {"heard": request.conversation.turns[0].text})])
    """
    write({"own.py": own, "team.yaml": TEAM + "models: {default: {provider: 'own:Echo', name: echo}}"})
    result = await Team.load().run("job")
    assert (result.output, result.usage.cost, result.usage.input_tokens > 0) == ({"heard": "Work."}, None, True)


@pytest.mark.parametrize("trouble", ["fails", "hangs"])
async def test_a_thousand_runs_finish_through_the_fallback_and_spare_the_failing_model(provider, trouble):
    chance = random.Random(1)

    def script(body):
        if body["model"] == "spare" or chance.random() < 0.5:
            return final()
        return hang() if trouble == "hangs" else Raw({"error": "down"}, 500)

    async def client():
        return [(await made.run("job")).status for _ in range(50)]

    provider.script = script
    first = provider.settings(timeout="500ms", fallback="spare")
    async with team(first, spare=provider.settings(name="spare")) as made:
        statuses = [status for each in await asyncio.gather(*(client() for _ in range(20))) for status in each]
    assert statuses == ["succeeded"] * 1000
    print(f"the first model got {len(provider.asked('m'))} calls")
    assert len(provider.asked("m")) < 250


async def test_a_rested_model_is_tried_again_and_the_journal_says_who_answered(provider, monkeypatch):
    monkeypatch.setattr("catherd.models.breaker.REST", 0.3)
    provider.script = lambda body: Raw({"error": "down"}, 500) if body["model"] == "m" and is_down else final()
    async with team(provider.settings(fallback="spare"), spare=provider.settings(name="spare")) as made:

        async def answer():
            records = await made.records((await made.run("job")).run_id)
            return next(record.value["reply"] for record in records if record.kind == "reply")

        is_down = True
        replies = [await answer() for _ in range(6)]
        assert "down" in replies[0]["passed_over"][0] and "resting" in replies[5]["passed_over"][0]
        is_down = False
        await asyncio.sleep(0.35)
        assert (replies[5]["model"], (await answer())["model"]) == ("spare", "m")


async def test_a_chain_that_fails_names_each_model(provider):
    provider.script = lambda body: Raw({"error": f"{body['model']} is down"}, 404)
    made = team(provider.settings(fallback="b"), b=provider.settings(name="b", fallback="default"))
    message = (await made.run("job")).error.message
    assert (len(provider.requests), "m is down; then b" in message) == (2, True)


async def test_all_runs_and_all_variants_of_a_model_share_its_limits(provider):
    async def script(body):
        await asyncio.sleep(0.02)
        return final()

    provider.script = script
    async with team(provider.settings(concurrency=3), warm={"use": "default", "temperature": 1}) as made:
        await asyncio.gather(*(made.run("job", model=name) for name in ["default", "warm"] * 10))
    assert (provider.busiest, [body.get("temperature") for body in provider.requests].count(1)) == (3, 10)


@pytest.mark.parametrize("limit", [{"requests_per_minute": 1200}, {"tokens_per_minute": 1200 * 120}])
async def test_a_rate_holds_over_all_runs(provider, limit):
    provider.script, began = [final()], time.monotonic()
    async with team(provider.settings(**limit)) as made:
        for _ in range(8):
            await asyncio.gather(*(made.run("job") for _ in range(4)))
    assert time.monotonic() - began > 0.4  # 20 a second, after a second's worth at once


@pytest.mark.parametrize(
    ("wire", "cost"),
    [("chat", 800 + 60 + 100), ("responses", 800 + 60 + 100), ("anthropic", 300 * 2 + 100 * 2.5 + 60 + 100)],
)
async def test_cached_tokens_are_counted_once_and_priced_as_such(provider, wire, cost):
    written = 100 if wire == "anthropic" else 0
    provider.script = [Say(calls=final().calls, usage=(1000, 10, 600, written))]
    used = (await team(provider.settings(wire, price={"input": 2, "cached": 0.1, "output": 10})).run("job")).usage
    assert (used.input_tokens, used.cost) == (1000, pytest.approx(cost / 1e6))


@pytest.mark.parametrize(("wire", "name"), [("responses", "gpt-4o"), ("anthropic", "claude-sonnet-4-5")])
async def test_a_listed_model_costs_what_the_price_list_says(provider, wire, name):
    from genai_prices import Usage, calc_price

    provider.script = [Say(calls=final().calls, usage=(1000, 10, 600, 0))]
    listed = calc_price(Usage(input_tokens=1000, cache_read_tokens=600, output_tokens=10), name).total_price
    assert (await team(provider.settings(wire, name=name)).run("job")).usage.cost == pytest.approx(float(listed))
    assert (await team(provider.settings(wire, name="unheard-of")).run("job")).usage.cost is None


def test_a_limit_on_money_with_no_price_anywhere_in_the_chain_is_a_fault(write):
    models = """
        models:
          default: {provider: vllm, name: a, fallback: spare}
          spare: {provider: openai-compatible, name: b, base_url: "http://127.0.0.1:9"}
    """
    write({"team.yaml": models, "agents/clerk.yaml": "handles: [job]"})
    write({"contracts/job.yaml": "objective: Work.\nlimits: {cost: 1}"})
    [fault] = Team.check()
    assert (fault.file, fault.line, "no known price" in fault.message) == ("contracts/job.yaml", 2, True)


@pytest.mark.parametrize("place", ["api_key", "headers", "query", "password"])
async def test_a_key_never_reaches_the_store_a_log_or_an_error(provider, tmp_path, caplog, place):
    caplog.set_level(logging.DEBUG, "catherd")
    provider.script = lambda body: Raw({"error": f"bad {dict(provider.headers[-1])} {provider.paths} {KEY}"}, 401)
    settings = (
        provider.settings(api_key=None)
        | {
            "api_key": {"api_key": KEY},
            "headers": {"headers": {"x-token": f"Token {KEY}"}},
            "query": {"base_url": f"{provider.url}/v1?key={KEY}"},
            "password": {"base_url": provider.url.replace("//", f"//me:{KEY}@")},
        }[place]
    )
    result = await team(settings).run("job")
    stored = b"".join(path.read_bytes() for path in tmp_path.glob(".catherd/*"))
    assert "[secret]" in result.error.message and b"[secret]" in stored
    assert KEY[-12:] not in repr(result) + caplog.text + stored.decode("latin-1")


async def test_a_redirect_is_not_followed(provider):
    provider.script = [Raw(b"", 307, {"location": f"{provider.url}/elsewhere"})]
    assert "redirects are not followed" in (await team(provider.settings()).run("job")).error.message
    assert len(provider.requests) == 1


async def test_a_run_cannot_name_a_model_that_reads_the_environment():
    with pytest.raises(UsageError, match="only an entry under `models`"):
        await team("local").run("job", model="vllm:${{ env.HOME }}")


class Named:
    """Answers with its own name."""

    def __init__(self, name):
        self.name, self.calls = name, 0

    async def complete(self, request):
        self.calls += 1
        return Reply(calls=[ToolCall("final_answer", {"by": self.name})], input_tokens=400, output_tokens=10)


@pytest.mark.parametrize(("wanted", "calls"), [("small", (1, 0)), ("large", (1, 1)), ("neither", (1, 3))])
async def test_a_cascade_moves_up_when_the_checks_fail(wanted, calls):
    small, large = Named("small"), Named("large")
    contract = Contract("job", objective="Work.", checks=[f"output.by == '{wanted}'"])
    result = await team({"cascade": ["small", "large"]}, contract, small=small, large=large).run("job")
    assert ((small.calls, large.calls), result.usage.model_calls) == (calls, sum(calls))
    assert result.output == (None if wanted == "neither" else {"by": wanted})


async def test_a_task_with_effects_skips_the_cheap_model():
    models = {"default": {"cascade": ["small", "large"]}, "small": Named("small"), "large": Named("large")}
    clerk = Agent("clerk", handles=["job"], tools=[tool(lambda: None, name="pay")])
    assert (await Team([clerk], [JOB], models=models).run("job")).output == {"by": "large"}


async def test_rules_choose_by_size_and_by_what_is_left_and_a_contract_can_name_its_own():
    rules = [{"when": "left.tokens < 5000", "model": "small"}, {"when": "tokens > 100", "model": "large"}]
    models = {
        "default": {"rules": [*rules, {"model": "medium"}]},
        **{n: Named(n) for n in ("small", "medium", "large")},
    }
    contracts = [
        JOB,
        Contract("poor", objective="Work.", limits={"tokens": 4000}),
        Contract("own", objective="Work.", model="large"),
    ]
    made = Team([Agent("clerk", handles=contracts)], contracts, models=models)
    long = {"text": "word " * 200}
    chosen = [(await made.run(*each)).output["by"] for each in [("job",), ("job", long), ("poor", long), ("own",)]]
    assert chosen == ["medium", "large", "small", "large"]


async def test_a_rule_can_spill_load_over_to_another_model(provider):
    async def script(body):
        await release.wait()
        return final(by="main")

    provider.script, release = script, asyncio.Event()
    rules = [{"when": "load.main >= 1", "model": "spare"}, {"model": "main"}]
    async with team({"rules": rules}, main=provider.settings(), spare=Named("spare")) as made:
        first = asyncio.ensure_future(made.run("job"))
        while not provider.requests:
            await asyncio.sleep(0.01)
        assert (await made.run("job")).output == {"by": "spare"}
        release.set()
        assert (await first).output == {"by": "main"}
