"""The files under deploy/, read as data."""

import json
import subprocess
from pathlib import Path

import yaml

from tests.support.programs import need

ROOT = Path(__file__).parents[2]
PROMETHEUS = ROOT / "deploy" / "prometheus"
CASE_FILES = sorted((PROMETHEUS / "tests").glob("*.yml"))
DASHBOARD = ROOT / "deploy" / "grafana" / "dashboards" / "prefixwatch.json"
ALERTMANAGER = ROOT / "deploy" / "alertmanager" / "alertmanager.yml"


def read(path):
    return yaml.safe_load(path.read_text())


def rules(file):
    return [rule for group in read(PROMETHEUS / file)["groups"] for rule in group["rules"]]


def promtool_cases():
    return [case for file in CASE_FILES for case in read(file)["tests"]]


def dashboard():
    return json.loads(DASHBOARD.read_text())


def panels():
    return [panel for panel in dashboard()["panels"] if panel["type"] != "row"]


def run(program, *arguments, **options):
    """What the program prints. It must succeed."""
    done = subprocess.run([need(program), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
