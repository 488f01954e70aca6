import json
import re
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from serving import DESK, Served, sign_in, start
from support import ModelServer, cli, cli_json, completion, until

from catherd.server import api, console


def script(request):
    if "notes" not in request["messages"][0]["content"]:
        return completion(final_answer={"cause": "damaged"})
    if request["messages"][-1]["role"] == "tool":
        return completion(final_answer={"read": request["messages"][-1]["content"]})
    return completion(read_file={"path": re.search(r"holds (.*)\.\n", request["messages"][0]["content"])[1]})


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    with ModelServer() as model:
        model.script = script
        for name, text in {**DESK, ".env": f"MODEL_URL={model.url}"}.items():
            (folder / name).write_text(text)
        with Served(folder, "--max-body", 100_000, "--max-upload", 200_000) as running:
            yield running


@pytest.fixture
def desk(write, server):
    server.script = script
    return write(DESK)


def refused(response, status):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status
    return response.json()


def events(response):
    event = {}
    for line in response.iter_lines():
        if name := line.partition(": ")[0].strip(":"):
            event[name] = line.partition(": ")[2]
        elif event:
            yield event | {"data": json.loads(event["data"])}
            event = {}


def test_a_run_is_submitted_read_and_listed(served):
    ann = served.as_user("lister", "user")
    accepted = start(ann, wait=0, order="L1")
    assert accepted.status_code == 202
    result = ann.get(accepted.headers["location"], params={"wait": 60}).json()
    assert (result["status"], result["output"]) == (
        "succeeded",
        {"message": "We have paid you 40.", "cause": "damaged"},
    )
    ids = [result["run_id"], *(start(ann, "price", amount=n).json()["run_id"] for n in range(4))]
    first = ann.get("/v1/runs", params={"limit": 3}).json()
    second = ann.get("/v1/runs", params={"limit": 3, "before": first["next"]}).json()
    assert [run["run_id"] for run in first["runs"] + second["runs"]] == sorted(ids, reverse=True)
    assert second["next"] is None
    assert [r["run_id"] for r in ann.get("/v1/runs?name=refund_desk&status=succeeded").json()["runs"]] == ids[:1]
    assert ann.get("/v1/runs?status=failed").json()["runs"] == []
    trail = ann.get(f"/v1/runs/{ids[0]}/audit").json()
    assert [(act["who"], act["agent"]) for act in trail if "refund(" in act["detail"]] == [("lister", "cashier")]


def test_an_override_is_in_the_runs_audit(served):
    url = f"/v1/runs/{start(served.admin, order='V1').json()['run_id']}"
    output = served.admin.get(url).json()["output"]
    assert served.admin.post(f"{url}/override", json={"output": output, "reason": "checked"}).status_code == 200
    assert [act["who"] for act in served.admin.get(f"{url}/audit").json() if act["action"] == "override"] == ["admin"]


def test_one_idempotency_key_is_one_run_for_each_user(served):
    ann, bob, key = served.as_user("ann", "user"), served.as_user("bob", "user"), {"idempotency-key": "k"}
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: start(ann, order="K1", headers=key).json()["run_id"], range(8)))
    assert len(set(answers)) == 1
    assert served.witness.lines.count("paid K1 40") == 1
    assert start(ann, order="K1", headers=key, wait=0).json()["status"] == "succeeded"
    assert "something else" in refused(start(ann, order="K2", headers=key), 409)["detail"]
    assert start(bob, order="K3", headers=key).json()["run_id"] not in answers


def test_a_file_stands_in_for_a_source_of_its_sender_only(served):
    ann, bob = served.as_user("ann", "user"), served.as_user("bob", "user")
    file = ann.put("/v1/files/my nötes.txt", content=b"Ann's own.").json()["id"]
    body = {"name": "read", "sources": {"notes": [file]}}
    assert "Ann's own." in ann.post("/v1/runs?wait=60", json=body).json()["output"]["read"]
    assert refused(bob.post("/v1/runs", json=body), 422)["errors"][0]["path"] == "sources.notes"
    for path in ("../../notes.txt", str(served.folder / "notes.txt"), f"{file[:24]}/.."):
        refused(ann.post("/v1/runs", json={"name": "read", "sources": {"notes": [path]}}), 422)
    for name in (".env", "a%5Cb", "x" * 300):
        refused(ann.put(f"/v1/files/{name}", content=b"x"), 422)
    refused(ann.put("/v1/files/big.txt", content=iter([b"x" * 150_000] * 2)), 413)


@pytest.mark.parametrize(
    ("body", "status", "path"),
    [
        ('{"name": "refund_desk", "input": {"order": 1, "amount": 2}}', 422, "input.order"),
        ('{"name": "refund_desk", "input": {"order": "A"}}', 422, "input.amount"),
        ('{"name": "price", "inputs": {}}', 422, "inputs"),
        ('{"name": "price", "sources": {"note": ["x"]}}', 422, "sources.note"),
        ('{"name": "price", "name": "pay"}', 422, "body"),
        ('{"name": "price", "input": {"amount": NaN}}', 422, "body"),
        ('{"name": "price", "input": "\\ud800"}', 422, "body"),
        ('{"name": "price", "input": ' + "[" * 80 + "]" * 80 + "}", 422, "body"),
        ("[" * 90_000, 422, "body"),
        ("{'name': 1}", 422, "body"),
        ("", 422, "body"),
        ('{"name": "prize"}', 404, None),
        (" " * 100_001, 413, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_a_problem_with_its_field(served, body, status, path):
    found = refused(served.admin.post("/v1/runs", content=body, headers={"content-type": "application/json"}), status)
    assert [error["path"] for error in found["errors"]] == [path] * bool(path)


def test_a_stream_resumes_after_a_disconnect_and_loses_nothing(served):
    waiting = start(served.admin, order="S1", amount=200).json()
    url, seen = f"/v1/runs/{waiting['run_id']}/events", []
    with served.admin.stream("GET", url) as response:
        for event in events(response):
            if event["event"] == "result":
                break
            seen.append(event)
    assert event["data"]["status"] == "waiting"
    with served.admin.stream("GET", url, headers={"last-event-id": seen[-1]["id"]}) as response:
        served.admin.post(f"/v1/reviews/{waiting['reviews'][0]['id']}/approve", json={"args": {"amount": 150}})
        rest = list(events(response))
    assert rest[-1]["data"]["output"]["message"] == "We have paid you 150."
    with served.admin.stream("GET", url) as response:
        whole = [event for event in events(response) if event["event"] != "result"]
    assert whole == seen + [event for event in rest if event["event"] != "result"]
    assert len(whole) > len(seen) > 3


def test_a_decision_counts_once_and_is_on_the_audit_trail(served):
    ann, rita = served.as_user("ann", "user"), served.as_user("rita", "reviewer")
    waiting = start(ann, order="D1", amount=300).json()
    url = f"/v1/reviews/{waiting['reviews'][0]['id']}"
    refused(ann.post(f"{url}/approve"), 403)
    assert (
        refused(rita.post(f"{url}/approve", json={"args": {"amount": "x"}}), 422)["errors"][0]["path"] == "args.amount"
    )
    assert rita.post(f"{url}/approve?wait=60", json={"reason": "fair"}).json()["status"] == "succeeded"
    assert "already been decided" in refused(rita.post(f"{url}/approve"), 409)["detail"]
    assert served.witness.lines.count("paid D1 300") == 1
    acts = [act for act in served.admin.get("/v1/audit").json() if act["run_id"] == waiting["run_id"]]
    assert [(act["who"], act["action"], act["agent"]) for act in acts] == [
        ("rita", "approve", "cashier"),
        ("ann", "denied", None),
        ("ann", "start", "refund_desk"),
    ]


def test_cancelling_rejecting_and_publishing(served):
    waiting = start(served.admin, order="C1", amount=300).json()
    assert served.admin.post(f"/v1/runs/{waiting['run_id']}/cancel?wait=60").json()["status"] == "cancelled"
    review = start(served.admin, order="C2", amount=300).json()["reviews"][0]["id"]
    assert served.admin.post(f"/v1/reviews/{review}/reject?wait=60").json()["status"] == "failed"
    assert not [line for line in served.witness.lines if " C" in line]
    told = served.admin.post("/v1/events?wait=60", json={"topic": "refund.paid", "payload": {"paid": 5}}).json()
    assert told["output"]["outputs"] == {"tell": {"message": "We have paid you 5."}}


def test_a_role_limits_contracts_workflows_and_agents(served):
    clerk, narrow = served.as_user("cleo", "clerk"), served.as_user("nat", "narrow")
    assert start(clerk, order="R1").json()["status"] == "succeeded"
    refused(start(clerk, "pay", order="R2", amount=1), 403)
    assert "pay" not in refused(start(clerk, "pai"), 404)["detail"]
    assert start(narrow, "price", amount=1).json()["status"] == "succeeded"
    refused(start(narrow, order="R3"), 403)
    refused(narrow.post("/v1/events", json={"topic": "refund.paid", "payload": {"paid": 5}}), 403)
    refused(narrow.post(f"/v1/reviews/{start(clerk, amount=500).json()['reviews'][0]['id']}/approve"), 403)
    assert [agent["name"] for agent in narrow.get("/v1/registry").json()] == ["pricer"]


def test_a_role_limits_the_labels_of_its_runs(served):
    for client, labels in ((served.as_user("ann", "user"), []), (served.admin, None)):
        run_id = start(client, "price", amount=1).json()["run_id"]
        with sqlite3.connect(served.folder / ".catherd/store.db") as store:
            [(body,)] = store.execute("SELECT body FROM journal WHERE run = ? AND key = 'run'", [run_id])
        assert json.loads(body).get("labels") == labels


def test_a_key_has_a_budget_is_stored_hashed_and_can_be_revoked(served):
    made = served.admin.post("/v1/keys", json={"user": "bo", "role": "user", "budget": {"model_calls": 2}}).json()
    bo = served.client(made["secret"])
    results = [start(bo, "assess").json() for _ in range(3)]
    assert [result["status"] for result in results] == ["succeeded", "succeeded", "failed"]
    assert made["id"] in results[-1]["error"]["message"]
    assert not any(made["secret"].encode() in path.read_bytes() for path in (served.folder / ".catherd").glob("store*"))
    sign_in(bo, made["secret"])
    assert cli("keys", "--team", served.folder, "--revoke", made["id"]).returncode == 0
    refused(bo.get("/v1/runs"), 401)
    assert bo.get("/").status_code == 303
    bad = served.admin.post("/v1/keys", json={"user": "bo", "role": "user", "budget": {"tokens": -1}})
    assert refused(bad, 422)["errors"][0]["path"] == "budget.tokens"


ROLES = ("admin", "reviewer", "user", "viewer")
EVERYONE, SEERS, STAFF, STARTERS = ROLES, ("admin", "reviewer", "viewer"), ("admin", "reviewer"), ("admin", "user")
# Who gets past the checks, where the run and the review are someone else's.
ALLOWED = {
    "POST /v1/runs": STARTERS,
    "PUT /v1/files/{name}": STARTERS,
    "POST /v1/events": ["admin"],
    **{f"GET /v1/{page}": EVERYONE for page in ("runs", "reviews", "alerts", "registry", "openapi.json")},
    **{f"GET /v1/runs/{{run_id}}{page}": SEERS for page in ("", "/trace", "/dossier", "/audit", "/events")},
    **{f"POST /v1/runs/{{run_id}}/{act}": STAFF for act in ("cancel", "override", "revise")},
    "GET /v1/reviews/{review_id}": SEERS,
    **{f"POST /v1/reviews/{{review_id}}/{act}": STAFF for act in ("approve", "reject", "settle")},
    "GET /v1/corrections": STAFF,
    **dict.fromkeys(("GET /v1/audit", "GET /v1/keys", "POST /v1/keys", "DELETE /v1/keys/{key_id}"), ("admin",)),
    **dict.fromkeys(("GET /metrics", "GET /charts"), ("admin", "viewer")),
    **{f"GET /{page}": EVERYONE for page in ("", "start", "reviews", "alerts", "agents", "team")},
    **{f"GET /runs/{{run_id}}{page}": SEERS for page in ("", "/changes", "/dossier")},
    **dict.fromkeys(("GET /runs/{run_id}/correct", "POST /runs/{run_id}/correct", "POST /runs/{run_id}/cancel"), STAFF),
    **dict.fromkeys(("GET /start/{name}", "POST /start/{name}"), STARTERS),
    "GET /reviews/{review_id}": SEERS,
    "POST /reviews/{review_id}": STAFF,
    "GET /audit": ["admin"],
    "POST /sign-out": EVERYONE,
}
OPEN = {"GET /health", "GET /ready", "GET /sign-in", "POST /sign-in"}
BODIES = {
    "runs": {"name": "price", "input": {"amount": 1}},
    "events": {"topic": "other"},
    "override": {"output": {"message": "m"}, "reason": "r"},
    "revise": {"step": "tell", "output": {"message": "m"}, "reason": "r"},
    "settle": {"happened": True},
    "keys": {"user": "u", "role": "user"},
}


@pytest.mark.parametrize("role", [None, *ROLES])
def test_every_route_with_every_role(served, role):
    routes = {
        f"{m} {route.path}"
        for r in (api.router, api.probes, console.router)
        for route in r.routes
        for m in route.methods
    }
    assert routes == ALLOWED.keys() | OPEN
    owner = served.as_user("owner", "user")
    review = start(owner, order="M1", amount=500).json()["reviews"][0]["id"]
    spare = served.admin.post("/v1/keys", json=BODIES["keys"]).json()["id"]
    names = {"run_id": start(owner, order="M2").json()["run_id"], "review_id": review, "name": "price", "key_id": spare}
    key = role and served.new_key(f"a {role}", role)
    client, got = served.client(key), {}
    form = {"token": sign_in(client, key) if key else "", "answer": "no"}
    for route in ALLOWED:
        method, path = route.format(**names).split()
        body = {"json": BODIES.get(path.rpartition("/")[2], {})} if path.startswith("/v1") else {"data": form}
        response = client.request(method, path, **(body if method in ("POST", "PUT") else {}))
        is_sent_away = response.headers.get("location", "").startswith("/sign-in?")
        assert response.status_code < 500, route
        got[route] = response.status_code not in (401, 403, 404, 429) and not is_sent_away
        assert role or response.status_code in (401, 429) or is_sent_away, route
    assert got == {route: role in roles for route, roles in ALLOWED.items()}
    assert [served.client().get(path).status_code for path in ("/health", "/ready", "/sign-in")] == [200] * 3


def test_wrong_keys_are_slowed_down_and_lock_nobody_out(served):
    guesser = served.client()
    assert any(guesser.post("/sign-in", data={"key": "wrong"}).status_code == 429 for _ in range(2000))
    assert {guesser.post("/sign-in", data={"key": served.key}).status_code for _ in range(10)} == {303}


def test_lists_show_a_user_only_their_own(served):
    start(served.admin, order="O1", amount=500)
    stranger = served.client(key := served.new_key("stranger", "user"))
    assert stranger.get("/v1/runs?user=admin").json()["runs"] == stranger.get("/v1/reviews").json() == []
    sign_in(stranger, key)
    assert "No runs yet" in stranger.get("/").text
    assert "Nothing waits" in stranger.get("/reviews").text


def test_the_console_refuses_requests_from_other_sites(served):
    browser = served.client()
    token, form = sign_in(browser, served.key), {"f0": '{"amount": 1}'}
    assert browser.post("/start/price", data=form).status_code == 403
    for headers in ({"sec-fetch-site": "same-site"}, {"origin": "http://127.0.0.1:1"}, {"origin": "null"}):
        assert browser.post("/start/price", data=form | {"token": token}, headers=headers).status_code == 403
        assert browser.post("/sign-in", data={"key": served.key}, headers=headers).status_code == 403
    assert browser.post("/start/price", data=form | {"token": token}, headers={"origin": served.url}).status_code == 303
    assert browser.get("/v1/runs").status_code in (401, 429)
    assert browser.post("/sign-in", data={"key": served.key, "next": "//example.com"}).headers["location"] == "/"


def test_the_description_is_valid_and_schemathesis_finds_no_server_error(served):
    import schemathesis
    from hypothesis import HealthCheck, given, settings

    described = served.admin.get("/v1/openapi.json").json()
    schema = schemathesis.openapi.from_dict(described)
    schema.validate()
    key = served.new_key("fuzzer", "admin")
    for operation in (each.ok() for each in schema.get_all_operations()):

        @settings(max_examples=8, suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy())
        def probe(case):
            response = case.call(base_url=served.url, headers={"authorization": f"Bearer {key}"})
            assert response.status_code < 500

        probe()


def test_rate_and_queue_depth_are_limited(desk):
    with Served(desk, "--rate", 5, "--max-queue", 2) as served:
        ann, bob = served.as_user("ann", "user"), served.as_user("bob", "user")
        too_fast = until(lambda: (response := ann.get("/v1/runs")).status_code != 200 and response)
        assert refused(too_fast, 429) and too_fast.headers["retry-after"]
        browser, key = served.client(), served.new_key("cy", "user")
        assert any(browser.post("/sign-in", data={"key": key}).status_code == 429 for _ in range(200))
        answers = [start(bob, "price", wait=0, amount=1, held=True) for _ in range(6)]
        assert answers[0].status_code == 202
        assert "queue is full" in refused(answers[-1], 429)["detail"]
        (desk / "go").touch()
        until(lambda: start(bob, "price", amount=1).status_code == 200)


def test_nobody_approves_their_own_request_where_the_team_forbids_it(desk, write):
    write({"team.yaml": DESK["team.yaml"].replace("access:", "access:\n  self_approval: false")})
    with Served(desk) as served:
        waiting = start(served.admin, amount=500).json()
        url = f"/v1/reviews/{waiting['reviews'][0]['id']}/approve?wait=60"
        assert "own request" in refused(served.admin.post(url), 403)["detail"]
        assert served.as_user("rita", "reviewer").post(url).json()["status"] == "succeeded"
        refused(served.admin.post(f"/v1/runs/{waiting['run_id']}/override", json=BODIES["override"]), 403)


def test_killing_the_server_loses_no_acknowledged_run(desk):
    with Served(desk) as served, ThreadPoolExecutor(4) as pool:
        acknowledged = {}

        def send(number):
            while True:
                try:
                    order = f"{number}-{len(acknowledged)}"
                    acknowledged[start(served.admin, wait=0, order=order, held=True).json()["run_id"]] = order
                except httpx.TransportError:
                    return

        senders = [pool.submit(send, number) for number in range(4)]
        until(lambda: len(acknowledged) >= 40)
        served.process.kill()
        for sender in senders:
            sender.result()
    (desk / "go").touch()
    with Served(desk, key=served.key) as again:
        assert "#" not in again.said
        for run_id, order in acknowledged.items():
            assert again.admin.get(f"/v1/runs/{run_id}?wait=60").json()["status"] == "succeeded"
            assert again.witness.lines.count(f"paid {order} 40") == 1


def test_shutdown_finishes_the_requests_and_the_runs_in_flight(desk):
    with Served(desk) as served, ThreadPoolExecutor(1) as pool:
        start(served.admin, wait=0, order="left", held=True)
        awaited = pool.submit(start, served.admin, order="awaited", held=True)
        until(lambda: len(served.admin.get("/v1/runs").json()["runs"]) == 2)
        served.process.send_signal(signal.SIGTERM)
        with pytest.raises(httpx.TransportError):
            until(lambda: not served.client().get("/health"))
        (desk / "go").touch()
        assert awaited.result().json()["status"] == "succeeded"
        assert served.process.wait(60) == 0
    assert [run["status"] for run in cli_json("runs")] == ["succeeded"] * 2


def test_a_port_in_use_and_a_short_admin_key_are_explained(served, desk, monkeypatch):
    assert "cannot listen" in cli("serve", "--port", served.url.rpartition(":")[2]).stderr
    monkeypatch.setenv("CATHERD_ADMIN_KEY", "short")
    assert "at least 24" in cli("serve", "--port", 0).stderr
    monkeypatch.setenv("CATHERD_ADMIN_KEY", "k" * 24)
    with Served(desk, key="k" * 24) as running:
        assert running.admin.get("/v1/keys").json()[0]["id"] == "settings"
