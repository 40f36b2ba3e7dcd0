"""Odd specs for both resources, made from their schemas. The same ones on every run."""

import json
import operator

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tenure.resources import crds

DURATIONS = ["2s", "1500ms", "1.5s", "1m30s", " 1m 30 s", "1.000001s", ".9m", "5m"]
_CHECKS = "httpGet", "tcpSocket", "grpc", "readinessProbe"
_HOOKS = "position", "promote", "follow", "demote"
_LEFT_OUT = "external", "ensemble", "ensembleRef", "exec"


def odd_specs(kind, count):
    """Up to `count` specs, the largest first. A group's names no ensemble. An API server refuses some of them."""
    (definition,) = [each for each in crds.definitions() if each["spec"]["names"]["kind"] == kind]
    specs = []

    @settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(values(definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]))
    def collect(spec):
        specs.append(spec)

    collect()
    return sorted(specs, key=lambda spec: -len(json.dumps(spec)))


def values(schema, name=""):
    """Mostly what the schema's rules admit, edges included; the API server has the last word."""
    rules = json.dumps(schema.get("x-kubernetes-validations", ()))
    text = st.text(st.characters(codec="utf-8"), max_size=min(schema.get("maxLength", 12), 12))
    if "enum" in schema:
        return st.sampled_from(schema["enum"])
    if "properties" in schema:
        fields = {key: values(node, key) for key, node in schema["properties"].items() if key not in _LEFT_OUT}
        required = {key: fields.pop(key) for key in schema.get("required", ())}
        if name == "health":
            kinds = [st.fixed_dictionaries({kind: fields.pop(kind)}) for kind in _CHECKS]
            rest = st.fixed_dictionaries({}, optional=fields)
            return st.builds(operator.or_, st.one_of(kinds), rest)
        if name in _HOOKS:
            return st.fixed_dictionaries({"httpPost": fields.pop("httpPost")}, optional=fields)
        if "valueFrom" in fields:
            sources = [st.fixed_dictionaries({source: value}) for source, value in fields.items()]
            return st.builds(operator.or_, st.fixed_dictionaries(required), st.one_of(sources))
        if name == "service":
            required["type"] = st.just("LoadBalancer")
            del fields["type"]
        return st.fixed_dictionaries(required, optional=fields)
    if schema.get("x-kubernetes-int-or-string"):
        return st.sampled_from([0, 3, "1Gi", ".5", "100m"] if "minimum" in schema else [1, 8080, 65535, "http", "x-9"])
    if "duration" in rules:
        return st.sampled_from(DURATIONS[:4] if name == "timeout" else DURATIONS)
    known = {
        "name": st.sampled_from(["a", "main", "0", "x-y", "leader", "http-metrics"]),
        "host": st.sampled_from(["", "localhost", "::1"]),
        "election": st.just("main"),
        "replicas": st.just(1),
        "path": st.from_regex(r"/[!-~]{0,12}", fullmatch=True),
        "curatorLatch": st.sampled_from(["/a", "/a/b/", "/%"]),
        "schedule": st.from_regex(r"@hourly|([-0-9LW*?/,#]{1,3} ){4,5}\*", fullmatch=True),
        "timeZone": text | st.sampled_from(["UTC", "Europe", "../zone", "Asia/Kathmandu"]),
    }
    match schema["type"]:
        case _ if name in known:
            return known[name]
        case "array":
            return st.lists(values(schema["items"]), max_size=2)
        case "object":
            return st.dictionaries(text, values(schema.get("additionalProperties", {"type": "string"})), max_size=2)
        case "integer":
            return st.integers(schema["minimum"], schema["maximum"])
        case "boolean":
            return st.booleans()
    return st.just("a") if "pattern" in schema else text
