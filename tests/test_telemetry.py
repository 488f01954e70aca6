"""Logs, traces and metrics, as the programs that read them get them."""

import asyncio
import json
import re
import subprocess

import pytest
import servers
from aiohttp import web
from serving import DESK, Served, start
from support import CATHERD, ROOT, cli, completion, until

ORDER = json.dumps({"order": "A1", "amount": 500, "complaint": "private words"})


@pytest.fixture
def desk(write, server):
    server.script = [completion(final_answer={"cause": "late"})]
    return write(DESK)


def test_each_log_line_is_json_with_its_ids_and_no_content(desk, monkeypatch):
    monkeypatch.setenv("CATHERD_LOG", "json")
    done = cli("run", "refund_desk", "--input", ORDER, "--json")
    lines = [json.loads(line) for line in done.stderr.splitlines()]
    assert {line["run"] for line in lines} == {json.loads(done.stdout)["run_id"]}
    [reply] = [line for line in lines if line["event"] == "reply"]
    assert (reply["task"], reply["agent"], reply["input_tokens"]) == ("refund_desk/assess", "analyst", 10)
    assert "private" not in done.stderr


@pytest.mark.parametrize("with_content", ["", "1"])
async def test_a_run_that_crossed_a_kill_and_a_pause_is_one_connected_trace(desk, monkeypatch, with_content):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    async def receive(request):
        sent = ExportTraceServiceRequest.FromString(await request.read())
        spans.extend(span for each in sent.resource_spans for scope in each.scope_spans for span in scope.spans)
        return web.Response(content_type="application/x-protobuf")

    def run():
        with subprocess.Popen([*CATHERD, "run", "refund_desk", "--input", ORDER[:-1] + ', "held": true}'], stderr=subprocess.PIPE, text=True) as first:  # fmt: skip
            next(line for line in first.stderr if "assess: verified" in line)
            first.kill()
        (desk / "go").touch()
        waiting = json.loads(cli("resume", json.loads(cli("runs", "--json").stdout)[0]["run_id"], "--json").stdout)
        assert cli("approve", waiting["reviews"][0]["id"]).returncode == 0

    spans, runner = [], web.ServerRunner(web.Server(receive))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("CATHERD_OTLP", f"http://127.0.0.1:{runner.addresses[0][1]}")
    monkeypatch.setenv("CATHERD_OTLP_CONTENT", with_content)
    await asyncio.to_thread(run)
    await runner.cleanup()
    names = {span.span_id: span.name for span in spans}
    parents = {span.name: names[span.parent_span_id] if span.parent_span_id else None for span in spans}
    assert (len({span.trace_id for span in spans}), len(names), list(parents.values()).count(None)) == (
        1,
        len(spans),
        1,
    )
    assert [parents[name] for name in ("chat m", "execute_tool refund", "review approval", "invoke_agent analyst")] == [
        "invoke_agent analyst",
        *["invoke_agent cashier"] * 2,
        "invoke_agent refund_desk",
    ]
    assert ("private words" in str(spans), "gen_ai.usage.input_tokens" in str(spans)) == (bool(with_content), True)


def test_prometheus_scrapes_the_server_and_runs_every_rule_and_every_dashboard_query(desk):
    rules = ROOT / "deploy/alerts.yml"
    subprocess.run([servers.program("promtool"), "check", "rules", rules], check=True)
    panels = json.loads((ROOT / "deploy/dashboard.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m") for each in panels for target in each.get("targets", ())
    ]
    with Served(desk) as served:
        job = {
            "job_name": "catherd",
            "scrape_interval": "200ms",
            "bearer_token": served.new_key("prometheus", "viewer"),
        }
        job["static_configs"] = [{"targets": [served.url.removeprefix("http://")]}]
        with servers.Prometheus({"scrape_configs": [job], "rule_files": [str(rules)]}) as prometheus:
            served.admin.post(f"/v1/reviews/{start(served.admin, amount=500).json()['reviews'][0]['id']}/approve")
            served.admin.post(f"/v1/reviews/{start(served.admin, 'book').json()['reviews'][0]['id']}/reject")
            until(lambda: all(map(prometheus.query, queries)))
        exposed = served.admin.get("/metrics").text
    assert [name for name in re.findall(r"catherd_\w+", rules.read_text()) if name not in exposed] == []
