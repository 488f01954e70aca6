"""Teams as files: every fault at once, each with its line."""

import json
import re
import textwrap

import jsonschema_rs
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML
from support import ROOT, cli

from catherd import Agent, Team, TeamError, UsageError
from catherd.testing import ScriptedModel, answer

ECHO = "def echo(task):\n    return task.input\n"
SOUND = """\
agents:
  a: {run: "tools:echo", handles: [job]}
contracts:
  job: {}
"""


def faults(folder):
    return [str(fault) for fault in Team.check(folder)]


def test_check_reports_every_fault_at_once(write):
    team = """
        models:
          default: {provider: openai-compatible, name: m, base_url: "${{ env.NO_SUCH_URL }}"}
        sources:
          tickets: nothing.csv
        agents:
          analyst:
            instrucions: Hello
            handles: [count, cuont]
            tools: [serach]
            sources: [ticket]
          chatty:
            instructions: The key is ${{ env.KEY }}
        contracts:
          count:
            objective: Count.
            version: 1.10
            output: {properties: {top: {}}}
            must_call: [aggregate]
            checks:
              - size(output.top) ==
              - output.tpo > 1
              - python: checks:nothing
            limits: {time: soon, token: 3}
          lonely:
            input: {type: objekt}
            input: {}
        workflows:
          w:
            steps:
              a: {contract: count, needs: [b]}
              b: {contract: cont, input: "${{ steps.a.output }}"}
              c: {contract: count, when: steps.d.output}
        limitz: {}
    """
    expected = [
        (2, "NO_SUCH_URL is not set"),
        (4, "no file"),
        (7, "did you mean 'instructions'"),
        (8, "did you mean 'count'"),
        (9, "did you mean 'search'"),
        (10, "did you mean 'tickets'"),
        (12, "only connection settings"),
        (16, "put it in quotes"),
        (18, "may not use 'aggregate'"),
        (20, "bad expression"),
        (21, "did you mean 'top'"),
        (22, "cannot import checks"),
        (23, "not a duration"),
        (23, "did you mean 'tokens'"),
        (24, "no agent handles it"),
        (25, "not a valid JSON Schema"),
        (26, "appears twice"),
        (30, "a → b → a"),
        (31, "did you mean 'count'"),
        (32, "unknown step 'd'"),
        (33, "did you mean 'limits'"),
    ]
    found = faults(write({"team.yaml": team}))
    assert [any(f.startswith(f"team.yaml:{line}:") and text in f for f in found) for line, text in expected] == [
        True
    ] * len(expected), found
    assert len(found) == len(expected), found


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"team.yaml": "agents:\n\ta: {}"}, "team.yaml:2: not valid YAML"),
        ({"team.yaml": "- a"}, "should be a mapping"),
        ({"team.yaml": "a: " + "[" * 5000}, "nested more than"),
        ({"team.yaml": "a: &a [*a]"}, "nested more than"),
        (
            {"team.yaml": "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))},
            "expand to more than",
        ),
        ({"team.yaml": SOUND + "  b: !!python/object/apply:os.getcwd []"}, "team.yaml:5"),
        (
            {"team.yaml": SOUND.replace("job: {}", "job:\n    checks:\n      - input.a ? true : false")},
            "put the whole check in quotes",
        ),
        (
            {"team.yaml": SOUND.replace("{}", "{output: {$ref: 'http://127.0.0.1:9/s.json'}}")},
            "team.yaml:4: contracts.job.output",
        ),
        ({"tools.py": ECHO + "def broken(:\n"}, "tools.py:3: cannot import tools: SyntaxError"),
        ({"tools.py": ECHO + "import nothing_here\n"}, "tools.py:3: cannot import tools: ModuleNotFoundError"),
        (
            {
                "tools.py": ECHO
                + "from catherd import tool\n@tool(approval='args.amonut > 1')\ndef pay(amount: int): ...\n"
            },
            "did you mean 'amount'",
        ),
        ({"team.yaml": SOUND.replace("{}", "{output: {amount: number}}")}, "list fields under `properties`"),
        ({"team.yaml": SOUND.replace("{}", "{output: {properties: {a: {require: [b]}}}}")}, "did you mean 'required'"),
        ({"team.yaml": SOUND.replace("{}", "{objective: !!int x}")}, "team.yaml:4"),
        ({"team.yaml": SOUND + "sources: {t: []}"}, "team.yaml:5"),
        ({"tools.py": "def echo(): ..."}, "exactly one argument"),
        ({"workflows/w.yaml": "steps: {s: {contract: job}}\noutput: ${{ steps.s.outptu }}"}, "did you mean 'output'"),
        ({"workflows/w.yaml": "steps: {s: {contract: job, input: {a: '{{ input.a }}'}}}"}, "with the dollar sign"),
        ({"contracts/job.yaml": "objective: Again."}, "contracts/job.yaml:1: 'job' is already declared at team.yaml:4"),
        ({"agents/b.yaml": b"\n\nhandles: [jbo]"}, "agents/b.yaml:3: agents.b.handles[0]"),
        ({"workflows/w.yaml": "steps: {s: {contract: w}}"}, "w → w"),
    ],
)
def test_a_mistake_is_one_fault_with_its_place(write, files, fault):
    folder = write({"team.yaml": SOUND, "tools.py": ECHO} | files)
    [found] = faults(folder)
    assert fault in found
    with pytest.raises(TeamError):
        Team.load(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
async def test_yaml_is_read_as_1_2_however_it_was_saved(write, encoding):
    steps = "workflows:\n  w:\n    steps:\n      s:\n        contract: job\n        input: {a: no, on: 12:30, c: 2027-01-02, d: '{请在三天内回复客户}'}\n"
    folder = write({"team.yaml": (SOUND + steps).replace("\n", "\r\n").encode(encoding), "tools.py": ECHO})
    assert (await Team.load(folder).run("w")).output == {
        "a": "no",
        "on": "12:30",
        "c": "2027-01-02",
        "d": "{请在三天内回复客户}",
    }


async def test_two_teams_in_one_process_keep_their_own_modules(write):
    body = "from helper import WHO\ndef echo(task):\n    return {'who': WHO}\n"
    folder = write(
        {
            f"{n}/{name}": text
            for n in "xy"
            for name, text in {"team.yaml": SOUND, "tools.py": body, "helper.py": f"WHO = '{n}'"}.items()
        }
    )
    teams = [Team.load(folder / n) for n in "xy"]
    assert [(await team.run("job")).output["who"] for team in teams] == ["x", "y"]


async def test_a_profile_swaps_tools_and_resources_and_env_fills_them(write, monkeypatch):
    team = """
        resources: {bank: sandbox}
        agents: {a: {run: "tools.pay:body", handles: [job], tools: [pay]}}
        contracts: {job: {}}
        profiles:
          prod:
            tools: {pay: "tools.pay:really_pay"}
            resources: {bank: {make: "tools.pay:connect", args: {url: "${{ env.BANK }}"}}}
    """
    tools = """
        from catherd import ToolContext, tool
        def connect(url): return f"client of {url}"
        def body(task): return {"said": task.call("pay")}
        @tool
        def pay(context: ToolContext): return f"pretend with {context.resources['bank']}"
        @tool
        def really_pay(context: ToolContext): return f"really with {context.resources['bank']}"
    """
    folder = write({"team.yaml": team, "tools/pay.py": tools, ".env": b"\xef\xbb\xbfBANK=file\r\n"})

    async def said(**options):
        return (await Team.load(folder, **options).run("job")).output["said"]

    assert (await said(), await said(profile="prod")) == ("pretend with sandbox", "really with client of file")
    monkeypatch.setenv("BANK", "shell")
    monkeypatch.setenv("CATHERD_PROFILE", "prod")
    assert await said() == "really with client of shell"
    with pytest.raises(TeamError, match="did you mean 'prod'"):
        await said(profile="prd")


GATED = "from catherd import tool\n@tool(approval=True)\ndef pay(): return {'paid': 1}\ndef echo(task): return task.call('pay')\n"
WAITS = SOUND.replace("[job]}", "[job], tools: [pay], effect: read}").replace("{}", "{checks: ['output.paid > 0']}")


async def test_a_waiting_run_finishes_on_the_definition_that_it_began_with(write):
    folder = write({"team.yaml": WAITS, "tools.py": GATED})
    [review] = (await Team.load(folder).run("job")).reviews
    write({"team.yaml": WAITS.replace("> 0", "> 5").replace("job", "renamed")})
    assert (await Team.load(folder).approve(review.id)).status == "succeeded"


async def test_changed_code_under_a_waiting_run_needs_a_flag(write):
    folder = write({"team.yaml": WAITS, "tools.py": GATED})
    [review] = (await Team.load(folder).run("job")).reviews
    team = Team.load(write({"tools.py": GATED.replace(": 1", ": 2")}))
    with pytest.raises(UsageError, match=r"tool pay has changed.*--accept-changes"):
        await team.approve(review.id)
    assert (await team.approve(review.id, accept_changes=True)).output == {"paid": 2}


async def test_a_scripted_model_can_stand_in_for_a_teams_own(write):
    team = """
        agents: {a: {handles: [job], instructions: "Use {braces} for ${{ input.who }}."}}
        contracts: {job: {objective: Work., input: {properties: {who: {default: Ada}}}}}
    """
    model = ScriptedModel(answer())
    await Team.load(write({"team.yaml": team}), models={"default": model}).run("job")
    assert model.requests[0].system.startswith("Use {braces} for Ada.")


def test_the_schema_for_editors_fits_the_examples_and_catches_a_typo():
    validator = jsonschema_rs.validator_for(json.loads(cli("schema").stdout))
    for path in ROOT.glob("examples/*/team.yaml"):
        assert [error.message for error in validator.iter_errors(YAML(typ="safe").load(path))] == []
    assert not validator.is_valid({"agents": {"a": {"instrucions": ""}}})


def places(node, at=()):
    for key, item in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield (*at, key)
        yield from places(item, (*at, key))


EXAMPLE = YAML(typ="safe").load(ROOT / "examples/refunds/team.yaml")
JUNK = st.sampled_from([None, True, -1, 1.5, "", "x", "${{", "a:b", [], [None], [[1]], {}, {"x": None}, {"python": 3}])


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(list(places(EXAMPLE))), JUNK)
def test_no_value_anywhere_makes_check_crash(write, place, junk):
    node = broken = json.loads(json.dumps(EXAMPLE))
    for key in place[:-1]:
        node = node[key]
    node[place[-1]] = junk
    folder = write(
        {
            "team.yaml": json.dumps(broken, indent=1),
            "tools.py": textwrap.dedent((ROOT / "examples/refunds/tools.py").read_text()),
        }
    )
    assert all(fault.file and fault.line > 0 for fault in Team.check(folder))


async def test_a_module_imported_during_a_run_never_stands_in_for_a_later_teams(write):
    tools = "def body(task):\n    import helper\n    return {'by': helper.NAME}\n"
    team = "agents: {a: {run: 'tools:body', effect: read, handles: [job]}}\ncontracts: {job: {}}"
    for name in ("first", "last"):
        write({f"{name}/team.yaml": team, f"{name}/tools.py": tools, f"{name}/helper.py": f"NAME = '{name}'"})
    write({"between/team.yaml": team, "between/tools.py": tools})
    assert (await Team.load("first").run("job")).output == {"by": "first"}
    Team.load("between")
    assert (await Team.load("last").run("job")).output == {"by": "last"}


async def test_annotations_may_name_types_that_only_a_type_checker_imports(write):
    tools = """
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            from catherd import AgentTask
            from elsewhere import Output

        def body(task: AgentTask) -> Output:
            return {"n": 1}

        def is_one(output: Output) -> bool:
            return output["n"] == 1
    """
    team = """
        agents: {a: {run: 'tools:body', effect: read, handles: [job]}}
        contracts: {job: {checks: [{python: 'tools:is_one'}]}}
    """
    write({"team.yaml": team, "tools.py": tools})
    assert (await Team.load().run("job")).basis == "verified"


FLOW = """
agents:
  a: {handles: [job]}
contracts:
  job:
    objective: Work.
    output: {type: object, required: [freezer], properties: {freezer: {type: string}}}
workflows:
  flow:
    steps:
      first: {contract: job}
      second: {contract: job, input: {at: "${{ steps.first.output.freezer }}"}}
"""


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ("${{ steps.first.output.freezer }}", "steps.first.output.freezer", "is plain text"),
        ("${{ steps.first.output.freezer }}", "${input.batch}", "is plain text"),
        ("Work.", "Work at {{ input.temp }}.", "is plain text"),
        ("output.freezer", "output.frezer", "did you mean 'freezer'"),
        ("[freezer]", "[frezer]", "did you mean 'freezer'"),
        ("type: string", "type: str", "did you mean 'string'"),
        ("type: string", "type:string", "a space after the colon"),
        ("type: string", "enum: [“F1”]", "curly quotes"),
        ("Work.", "Work.\n    checks: [output.freezer != “Z”]", "curly quotes"),
        ("Work.", 'Work.\n    checks:\n      - output.freezer != "rack #2"', "starts a comment"),
        ("Work.", "Work.\n    grounding:\n      output.freezer: {copy: input.rows[0]}", "in quotes"),
        ("    output:", "   output:", "indentation"),
        ("    output:", "\xa0\xa0\xa0\xa0output:", "non-breaking"),
        ("handles: [job]", "handles: [job], limits: {repairs: 0}", "only on a contract"),
        ("workflows:", "limits: {run: {size: 10}}\nworkflows:", "only on a contract"),
    ],
)
def test_a_slip_of_the_hand_is_named_before_any_run(write, right, wrong, said):
    assert Team.check(write({"team.yaml": FLOW})) == []
    assert said in "".join(map(str, Team.check(write({"team.yaml": FLOW.replace(right, wrong)}))))


def test_memory_with_no_settings_is_on():
    assert Agent("a", memory={}).memory == Agent("a", memory=True).memory != Agent("a", memory=False).memory


@pytest.mark.parametrize(
    ("cell", "column", "said"),
    [("4", "temp_c", ""), ("4", "Temp_C", "did you mean 'temp_c'"), ("RT", "temp_c", "advice: .* holds 'RT'")],
)
def test_the_columns_that_checks_name_are_looked_up_in_the_table(write, cell, column, said):
    check = f"    checks: ['sources.t.exists(r, r.{column} == -80)']\nworkflows:"
    team = FLOW.replace("workflows:", check) + "sources: {t: t.csv}\n"
    folder = write({"team.yaml": team, "t.csv": f"freezer,Temp C\nF1,-80\nF2,-20\nF3,{cell}\n"})
    found = "".join(map(str, Team.check(folder, advise=True)))
    assert re.search(said, found) if said else not found
    assert bool(Team.check(folder)) == (column == "Temp_C")
