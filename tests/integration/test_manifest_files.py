"""A local group reads the files that kubectl reads, and refuses them in the words of a real API server."""

import json
import re
import subprocess

import pytest
import yaml

from tenure.local.manifest import ServicePort, read
from tenure.local.validation import InvalidGroup, admit
from tests.integration.test_crd_validation import ADMITTED, HTTP, REFUSED, Groups, job
from tests.support.apps import EXAMPLES, TENURE
from tests.support.specs import odd_specs

GROUP = EXAMPLES / "quickstart/1-group.yaml"
TEXT = GROUP.read_text()

MISTYPED = [
    [],
    "text",
    {"gate": "none"},
    {"gate": None},
    {"gate": False},
    {"leaseDuration": 2},
    {"leaseDuration": "2s\n"},
    {"networkPolicy": "yes"},
    {"prots": [], "health": {"path": "/"}},
    {"ports": {}},
    {"ports": [None]},
    {"ports": [{}]},
    {"ports": [{"port": 1}, {"port": 2}, {"port": 3}]},
    *({"ports": [{"port": port}]} for port in ("80", 1.5, 0, 70000, True)),
    {"ports": [HTTP | {"targetPort": True}]},
    {"elections": ["a"]},
    {"elections": [{"name": "a\n"}]},
    {"elections": [{"name": "É"}], "drainTimeout": "soon"},
    {"elections": [{"name": f"e{number}"} for number in range(17)]},
    {"service": {"labels": {"a": 1}}},
    {"service": {"labels": {f"a{number}": "" for number in range(65)}}},
    {"ensemble": {"backend": "ZooKeeper", "external": {"connect": ""}}},
    {"agent": {"resources": {"limits": {"cpu": 0.5, "memory": -1}}}},
    {"jobs": [job(), job()]},
    {"jobs": [{"name": "a"}]},
    {"hooks": {"follow": {"exec": {"command": []}}}},
    {"hooks": {"follow": {"exec": {"command": "/follow"}}}},
]
METADATA = [{}, {"name": "a.b"}, {"name": "9lives"}, {"name": "n" * 41}, {"name": "a", "lables": {}}]


def test_the_verdict_the_causes_and_the_defaults_are_the_api_servers(api_server):
    groups = Groups(api_server)
    specs = [*(spec for spec, *_ in REFUSED), *ADMITTED, *MISTYPED, *odd_specs("LeadershipGroup", 20)]
    bodies = [{"metadata": {"name": "app"}, "spec": spec} for spec in specs] + [{"metadata": each} for each in METADATA]
    for body in bodies:
        body |= {"apiVersion": groups.version, "kind": "LeadershipGroup"}
        status, answer = api_server.request("POST", f"{groups.path}?fieldValidation=Strict&dryRun=All", body)
        if status == 201:
            assert admit(body)["spec"] == answer["spec"]
            continue
        if status == 400:
            causes = [re.search("strict decoding error: .*", answer["message"])[0]]
        else:
            causes = [f"{each['field']}: {each['message']}" for each in answer["details"]["causes"]]
        with pytest.raises(InvalidGroup) as raised:
            admit(body)
        assert set(raised.value.causes) == set(causes), body


def test_the_command_prints_what_kubectl_prints(api_server, tmp_path):
    (file := tmp_path / "group.yaml").write_text(f"{TEXT}  leaseDuration: 10ms\n")
    refusal = api_server.kubectl("apply", "-n", api_server.new_namespace(), "-f", file, check=False).stderr
    done = subprocess.run([*TENURE, "dev", "-f", file, "--", "true"], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (1, f"Error: {refusal}")


def test_a_dump_from_a_cluster_gives_the_same_group(api_server, tmp_path):
    namespace = api_server.new_namespace()
    api_server.kubectl("apply", "-n", namespace, "-f", GROUP.parent)
    patch = json.dumps({"status": {"leader": "hello-0", "token": 7}})
    api_server.kubectl("patch", "-n", namespace, "lg/hello", "--subresource=status", "--type=merge", "-p", patch)
    for what, form, source in [("lg/hello", "yaml", GROUP), ("lg,deploy,svc", "json", GROUP.parent)]:
        dump = api_server.kubectl("get", "-n", namespace, what, "-o", form, "--show-managed-fields").stdout
        (tmp_path / "dump").write_text(dump)
        assert read(tmp_path / "dump") == read(source)


SAVED = {
    "a BOM and CRLF": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16, as PowerShell redirects": TEXT.encode("utf-16"),
    "empty and foreign documents": f"---\n# nothing\n---\nkind: ConfigMap\n---\n{TEXT}...\n---\n".encode(),
    "JSON with tabs": json.dumps(yaml.safe_load(TEXT), indent="\t").encode(),
    "a date with no quotes": TEXT.replace("metadata:", "metadata:\n  creationTimestamp: 2026-01-02T03:04:05Z").encode(),
    "empty fields": f"{TEXT}  jobs:\n  health:\nstatus:\n".encode(),
    "a number with a point": TEXT.replace("port: 80,", "port: 80.0,").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_may_be_saved_in_the_usual_ways(tmp_path, form):
    (tmp_path / "group.yaml").write_bytes(SAVED[form])
    manifest = read(tmp_path / "group.yaml")
    assert manifest == read(GROUP)
    assert manifest.services == [ServicePort("hello-leader", 80, "main", 8080, "http")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "there is no LeadershipGroup in"),
        ("a: b\n\tc: d", "line 2 is not YAML"),
        ("{{- if .Values.x }}\na: b", "helm template"),
        ("a: \xe9", "cannot read"),
        (TEXT.replace("v1alpha1", "v1"), 'no matches for kind "LeadershipGroup" in version "tenure.dev/v1"'),
        (TEXT.replace("kind: LeadershipGroup", "kind: Group"), 'no matches for kind "Group"'),
        (f"{TEXT}---\n{TEXT.replace('name: hello', 'name: other')}", "hello, other: choose one with --group"),
        (f"{TEXT}---\nkind: Secret\ndata: [a]", "Secret beside the group is not valid"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "group.yaml").write_text(text, encoding="latin-1")
    with pytest.raises(ValueError, match=cause):
        read(tmp_path / "group.yaml")


def test_one_of_several_groups_is_chosen_by_name():
    files = [EXAMPLES / "quickstart", EXAMPLES / "redis/redis.yaml"]
    assert [(each.name, each.replicas) for each in (read(files, "hello"), read(files, "counter"))] == [
        ("hello", 3),
        ("counter", 2),
    ]
    with pytest.raises(ValueError, match="no LeadershipGroup 'helo'; it has hello, counter"):
        read(files, "helo")
