"""What must agree across the package, the chart and the image."""

import tomllib
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tenure.version import VERSION

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_the_package_and_the_chart_have_the_version_of_the_source():
    chart = yaml.safe_load((ROOT / "charts/tenure/Chart.yaml").read_text())
    assert {PROJECT["version"], chart["version"], chart["appVersion"]} == {VERSION}


def test_the_image_pins_every_dependency_to_a_version_that_the_package_allows():
    lines = (ROOT / "hack/requirements.txt").read_text().splitlines()
    pins = {canonicalize_name(name): pin for name, pin in (line.split("==") for line in lines if line[0] != "#")}
    for dependency in map(Requirement, PROJECT["dependencies"]):
        pin = pins.get(canonicalize_name(dependency.name))
        assert pin and pin in dependency.specifier, f"{dependency} is pinned to {pin}: run hack/pin"
