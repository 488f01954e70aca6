"""The files under deploy/, as far as they can be tried with no container engine."""

import json
import os
import subprocess

import servers
from ruamel.yaml import YAML
from support import ROOT

from catherd.cli import main

CHART = ROOT / "deploy/helm"


def run(program, *args, **options):
    return subprocess.run([servers.program(program), *args], stdout=subprocess.PIPE, check=True, **options).stdout


def is_a_command(args):
    return bool(main.commands[args[0]].make_context(args[0], args[1:]))


def test_the_compose_file_is_valid():
    env = os.environ | {"PASSWORD": "a", "CATHERD_ADMIN_KEY": "b"}
    services = json.loads(run("docker-compose", "-f", ROOT / "deploy/compose.yaml", "config", "--format", "json", env=env))["services"]  # fmt: skip
    assert services.keys() == {"server", "worker", "postgres", "rabbitmq", "redis"}
    assert is_a_command(services["server"]["command"])


def test_the_chart_gives_valid_resources(write):
    import kubernetes_validate

    pools = {"tills": {"agents": ["a", "b"], "maxReplicas": 9, "cpu": 70, "backlog": 50}}
    values = {"image": "team:1", "uploadsClaim": "files", "workers": pools, "weights": {"pay": {"a": 90, "b": 10}}}
    write({"values.json": json.dumps(values)})
    run("helm", "lint", "--strict", CHART, "-f", "values.json")
    found = [
        each for each in YAML(typ="safe").load_all(run("helm", "template", "desk", CHART, "-f", "values.json")) if each
    ]
    for each in found:
        kubernetes_validate.validate(each, "1.31", strict=True)
    assert sorted(each["kind"] for each in found) == [*["Deployment"] * 3, "HorizontalPodAutoscaler", "Job", "Service"]
    pods = [each["spec"]["template"]["spec"] for each in found if "template" in each["spec"]]
    assert all(is_a_command(pod["containers"][0]["args"]) for pod in pods)
    assert ["weigh", "pay", "a=90", "b=10"] in [pod["containers"][0]["args"] for pod in pods]
