"""Every supported API server takes the CRDs, admits and refuses the same specs, and keeps stored objects editable."""

import itertools
import json

import pytest
import yaml

from tenure.controller.admission.injection import Injection, InjectionError, inject
from tenure.election.records import Roster, decode, encode
from tenure.resources import crds
from tenure.resources.group import GroupSpec
from tenure.resources.ports import PortSpec
from tests.support.release import release_source
from tests.support.specs import DURATIONS, odd_specs
from tests.support.waiting import wait_for

HTTP = {"name": "http", "port": 80, "targetPort": 8080}
GET = {"httpGet": {"port": 8080}}
ZOOKEEPER = {"backend": "ZooKeeper", "external": {"connect": "zk.invalid/one"}}
HOOK = {"exec": {"command": ["/hook"]}}
COPIES = {"hooks": {"position": HOOK, "promote": HOOK}, "replication": {"copies": 2}}
QUARTZ = ["0 0 12 ? * 2", "0 15 10 ? * 6L", "0 15 10 ? * 6#3", "0 0 9 ? * 2-6", " 0 0 9  ? * MON,4"]


def job(schedule="@hourly", **fields):
    return {"name": "a", "schedule": schedule, "httpPost": {"port": 8080}} | fields


def with_headers(*headers):
    return job(httpPost={"port": 8080, "httpHeaders": list(headers)})


def from_secret(name="jobs", key="token"):
    return {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}


def twin_of(name):
    """Another port name with the same default gate number."""
    number = PortSpec(name=name, port=1).gate_number
    others = ("".join(letters) for letters in itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=3))
    return next(other for other in others if PortSpec(name=other, port=1).gate_number == number)


TWINS = [{**HTTP, "name": "longest-10"}, {"name": twin_of("longest-10"), "port": 81}]
# Each spec, then the field and the cause that its refusal must name.
AWAY = {"name": "shared", "namespace": "elsewhere"}
REFUSED = [
    ({"hooks": {"container": "db"}}, "spec.hooks", "at least one"),
    ({"hooks": {"follow": {}}}, "spec.hooks.follow", "exactly one of exec and httpPost"),
    ({"hooks": {"follow": HOOK | {"httpPost": {"port": 1}}}}, "spec.hooks.follow", "exactly one"),
    ({"hooks": {"demote": {"exec": {"command": [""]}}}}, "spec.hooks.demote.exec.command", "a program"),
    ({"hooks": {"promote": HOOK | {"timeout": "30"}}}, "spec.hooks.promote.timeout", "written like 2s"),
    (COPIES | {"gate": "None"}, "spec.replication", "gate: Proxy"),
    (COPIES | {"hooks": {"position": HOOK}}, "spec.replication", "hooks.promote"),
    (COPIES | {"replication": {"copies": 0}}, "spec.replication.copies", "1"),
    (
        {"ensembleRef": AWAY, "elections": [{"name": "a", "curatorLatch": "/a"}]},
        "spec.elections",
        "another namespace's",
    ),
    ({"ensemble": ZOOKEEPER | {"allowedNamespaces": {"selector": {}}}}, "allowedNamespaces", "its one credential"),
    ({"ports": [{**HTTP, "appProtocol": "HTTP 1.1"}]}, "ports[0].appProtocol"),
    ({"ports": [{**HTTP, "idleAfter": "50"}]}, "ports[0].idleAfter", "from 1ms to 5m"),
    ({"leaseDuration": "10ms"}, "spec.leaseDuration", "from 1s to 5m"),
    ({"leaseDuration": "5m 1s"}, "spec.leaseDuration", "from 1s to 5m"),
    ({"leaseDuration": "soon"}, "spec.leaseDuration", "written like 2s"),
    ({"drainTimeout": "2"}, "spec.drainTimeout", "written like 2s"),
    ({"ensemble": {"replicas": 2}}, "spec.ensemble.replicas", "1, 3, 5 or 7"),
    ({"ensemble": {}, "ensembleRef": {"name": "shared"}}, "spec.ensembleRef", "not both"),
    ({"ensemble": {"external": {"connect": "zk.invalid"}}}, "spec.ensemble.external", "ZooKeeper"),
    ({"agent": {"resources": {"limits": {"memroy": "1Gi"}}}}, "spec.agent.resources.limits", "cpu, memory"),
    ({"agent": {"port": 4041}}, "spec.agent.port", "uses itself"),
    ({"networkPolicy": True, "gate": "None"}, "spec.networkPolicy", "gate: Proxy"),
    ({"elections": [{"name": "main", "curatorLatch": "/a"}]}, "spec.elections", "ZooKeeper"),
    ({"elections": [{"name": "a", "curatorLatch": "/a/../b"}], "ensemble": ZOOKEEPER}, "curatorLatch", "absolute"),
    ({"ports": TWINS}, "spec.ports", "same gate number"),
    ({"ports": [HTTP, {**HTTP, "port": 81}]}, "spec.ports[1]", "Duplicate"),
    ({"ports": [HTTP, {"port": 81}]}, "spec.ports", "needs a name"),
    ({"ports": [HTTP, {**HTTP, "name": "again"}]}, "spec.ports", "same port number"),
    ({"ports": [{**HTTP, "name": "n" * 64}]}, "spec.ports[0].name", "63"),
    ({"ports": [{**HTTP, "name": "HTTP"}]}, "spec.ports[0].name", "lower-case"),
    ({"ports": [{**HTTP, "gatePort": 8080}]}, "spec.ports", "port of the app"),
    ({"ports": [{"port": 62000}]}, "spec.ports", "port of the app"),
    ({"ports": [{**HTTP, "gatePort": 4040}]}, "spec.ports", "of the agent"),
    ({"ports": [{**HTTP, "election": "other"}]}, "spec.ports", "spec.elections"),
    ({"ports": [{**HTTP, "protocol": "UDP"}]}, "spec.ports", "gate: None"),
    ({"ports": [{**HTTP, "proxyProtocol": True}], "gate": "None"}, "spec.ports", "gate: Proxy"),
    ({"ports": [{**HTTP, "targetPort": "8080"}]}, "spec.ports[0].targetPort", "without quotes"),
    ({"ports": [{**HTTP, "targetPort": 70000}]}, "spec.ports[0].targetPort", "65535"),
    ({"ports": [{**HTTP, "targetPort": "Web"}]}, "spec.ports[0].targetPort", "should match"),
    ({"ports": [{**HTTP, "targetPort": "a--b"}]}, "spec.ports[0].targetPort", "should match"),
    ({"jobs": [job(httpPost={"port": "8080"})]}, "spec.jobs[0].httpPost.port", "should match"),
    ({"jobs": [job(httpPost={"port": 0})]}, "spec.jobs[0].httpPost.port", "65535"),
    ({"ports": [{**HTTP, "nodePort": 30080}]}, "spec.ports", "service.type"),
    (
        {"ports": [{"name": f"p{n}", "port": n, "nodePort": 30080} for n in (1, 2)], "service": {"type": "NodePort"}},
        "spec.ports",
        "same nodePort",
    ),
    ({"service": {"externalTrafficPolicy": "Local"}}, "spec.service.externalTrafficPolicy", "NodePort"),
    ({"service": {"loadBalancerSourceRanges": ["10.0.0.0/8"]}}, "spec.service.type", "LoadBalancer"),
    ({"service": {"ipFamilies": ["IPv4", "IPv6"]}}, "spec.service.ipFamilies", "ipFamilyPolicy"),
    ({"health": {}}, "spec.health", "exactly one"),
    ({"health": GET | {"readinessProbe": "app"}}, "spec.health", "exactly one"),
    ({"health": {"exec": {"command": ["true"]}}}, "spec.health.exec", "readinessProbe: CONTAINER"),
    ({"health": GET | {"period": "2s", "periodSeconds": 5}}, "spec.health.period", "not both"),
    ({"health": GET | {"timeout": "2s", "timeoutSeconds": 5}}, "spec.health.timeout", "not both"),
    ({"health": {"httpGet": {"port": 1, "host": "elsewhere.invalid"}}}, "spec.health.httpGet.host", "its own pod"),
    ({"health": {"httpGet": {"port": 1, "httpHeaders": [{"name": "A", "value": "b\r\nC: d"}]}}}, "[0].value", "match"),
    ({"jobs": [job("every hour")]}, "spec.jobs[0].schedule", "five cron fields"),
    ({"jobs": [job("@every day")]}, "spec.jobs[0].schedule", "@every 5m"),
    ({"jobs": [job("CRON_TZ=Europe/Berlin 0 9 * * *")]}, "spec.jobs[0].schedule", "timeZone"),
    ({"jobs": [job("TZ=UTC 0 9 * * *")]}, "spec.jobs[0].schedule", "timeZone"),
    ({"jobs": [job(election="other")]}, "spec.jobs", "spec.elections"),
    ({"jobs": [job(httpPost={"port": 1, "path": "/a\r\nX: y"})]}, "spec.jobs[0].httpPost.path", "start"),
    ({"jobs": [job(exec={"command": ["true"]})]}, "spec.jobs[0]", "exactly one of httpPost and exec"),
    ({"jobs": [{"name": "a", "schedule": "@daily"}]}, "spec.jobs[0]", "exactly one of httpPost and exec"),
    ({"runOnLeader": [{"container": "a", "election": "other"}]}, "spec.runOnLeader", "spec.elections"),
    ({"runOnLeader": [{"container": "a", "grace": "2h"}]}, "spec.runOnLeader[0].grace", "to 1h"),
    ({"runOnLeader": [{"container": "a"}, {"container": "a"}]}, "spec.runOnLeader[1]", "Duplicate"),
    ({"jobs": [job(catchUp="None")]}, "spec.jobs[0].catchUp", "Latest"),
    ({"jobs": [job(retries=-1)]}, "spec.jobs[0].retries", "0"),
    ({"jobs": [with_headers({"name": "A"})]}, "httpHeaders[0]", "exactly one"),
    ({"jobs": [with_headers({"name": "A", "value": "b"} | from_secret())]}, "httpHeaders[0]", "exactly one"),
    ({"jobs": [with_headers({"name": "A", "value": "b\r\nC: d"})]}, "httpHeaders[0].value", "match"),
    ({"jobs": [with_headers({"name": "tenure-token", "value": "1"})]}, "httpHeaders[0].name", "sets these"),
    ({"jobs": [with_headers({"name": "A"} | from_secret(key=".."))]}, "secretKeyRef.key", "match"),
    *(({"jobs": [job(schedule)]}, "spec.jobs", "MON") for schedule in QUARTZ),
]

COPIED_PROBE = {
    "httpGet": {"path": "ready", "port": "web", "scheme": "HTTPS", "httpHeaders": [{"name": "Host", "value": "a.b"}]},
    "initialDelaySeconds": 0,
    "periodSeconds": 10,
    "timeoutSeconds": 5,
    "successThreshold": 1,
    "failureThreshold": 3,
    "terminationGracePeriodSeconds": 60,
}
COPIED_SERVICE = {
    "type": "LoadBalancer",
    "externalTrafficPolicy": "Local",
    "internalTrafficPolicy": "Cluster",
    "sessionAffinity": "None",
    "loadBalancerSourceRanges": ["10.0.0.0/8"],
    "loadBalancerClass": "service.k8s.aws/nlb",
    "loadBalancerIP": "192.0.2.7",
    "allocateLoadBalancerNodePorts": True,
    "ipFamilies": ["IPv4"],
    "ipFamilyPolicy": "SingleStack",
}
SCHEDULES = ["*/5 * * * *", " @Daily\n", "@every 5m", "@every 1h30m", "0 0 9 ? * MON-FRI", "0 0 9 ? * FRI#3"]
SCHEDULES += ["0 0 12 * * 2", "0 12 ? * 2", "0 0 12 2 * ?", "0 0 12 ? * */2"]
LARGEST = {
    "ports": [{"name": f"port-name{letter}", "port": 80 + n} for n, letter in enumerate("abcdefghijklmnop")],
    "elections": [{"name": f"e{n}"} for n in range(16)],
    "jobs": [job("0," * 110 + "0 0 9 ? * MON", name=f"j{n}", election="e15", startingDeadline="1h") for n in range(32)],
}
ADMITTED = [
    COPIES,
    {"hooks": {"follow": {"httpPost": {"port": "web", "httpHeaders": [{"name": "A"} | from_secret()]}}}},
    {"runOnLeader": [{"container": "a"}], "jobs": [{"name": "a", "schedule": "@daily", "exec": {"command": ["x"]}}]},
    {"ports": [{**HTTP, "appProtocol": "kubernetes.io/h2c"}, {"name": "db", "port": 5432, "idleAfter": "1.5s"}]},
    None,
    LARGEST,
    {"ports": [{"port": 80}]},
    {"ports": [{"name": f"{'http-metrics':-<60}{n}", "port": 80 + n} for n in range(16)]},
    {"ports": [TWINS[0], TWINS[1] | {"gatePort": 9000}]},
    {"ports": [{**HTTP, "targetPort": "web", "nodePort": 30080}], "service": COPIED_SERVICE},
    {"service": {"ipFamilies": ["IPv6", "IPv4"], "ipFamilyPolicy": "PreferDualStack"}},
    {"health": COPIED_PROBE},
    {"health": {"grpc": {"port": 9000, "service": "shop"}}},
    {"health": {"tcpSocket": {"port": 9000, "host": "localhost"}, "period": "200ms"}},
    {"health": {"readinessProbe": "app"}},
    {"ensemble": {"podLabels": {"a/b": "false"}, "podAnnotations": {"linkerd.io/inject": "disabled"}}},
    {"agent": {"resources": {"limits": {"cpu": 1, "memory": "1Gi", "hugepages-2Mi": "2Mi", "example.com/gpu": 1}}}},
    {
        "ports": [HTTP],
        "jobs": [
            with_headers(
                {"name": "Host", "value": "billing.example"},
                *({"name": f"H{n}"} | from_secret("a.b", key) for n, key in enumerate([".env", "A_b", "A_b"])),
            )
            | {"suspend": True, "catchUp": "Latest", "retries": 3}
        ],
    },
    *({"leaseDuration": text} for text in DURATIONS),
    *({"jobs": [job(schedule)]} for schedule in SCHEDULES),
]


class Groups:
    """The LeadershipGroups of a new namespace. Each write returns the refusal, which is empty if there was none."""

    def __init__(self, server, api_group="tenure.dev"):
        self.server, self.version, self.namespace = server, f"{api_group}/v1alpha1", server.new_namespace()
        self.path = f"/apis/{self.version}/namespaces/{self.namespace}/leadershipgroups"
        self.last = None

    def create(self, spec, name="app", *, dry_run=False, **more):
        body = {"apiVersion": self.version, "kind": "LeadershipGroup", "metadata": {"name": name}, "spec": spec} | more
        return self._write("POST", f"{self.path}?fieldValidation=Strict{'&dryRun=All' * dry_run}", body)

    def patch(self, name, **body):
        return self._write("PATCH", f"{self.path}/{name}", body, content_type="application/merge-patch+json")

    def _write(self, *arguments, **options):
        status, self.last = self.server.request(*arguments, **options)
        assert status in (200, 201, 422), self.last
        return self.last["message"] if status == 422 else ""


@pytest.fixture
def groups(each_api_server):
    return Groups(each_api_server)


def member_refusal(groups, spec):
    """Why the API server refuses a pod that was injected for this spec, if it does. Raises InjectionError."""
    ports = [{"name": name, "containerPort": 7000 + n} for n, name in enumerate(["web", "http", "x-9"])]
    pod = {"metadata": {"name": "a"}, "spec": {"containers": [{"name": "a", "image": "app", "ports": ports}]}}
    pod = inject(pod, Injection(group="app", group_uid="u", spec=spec, image="tenure", store="s"))
    status, answer = groups.server.request("POST", f"/api/v1/namespaces/{groups.namespace}/pods?dryRun=All", pod)
    return "" if status == 201 else answer["message"]


def test_a_bad_spec_is_refused_with_the_field_and_the_cause(groups):
    for spec, *words in REFUSED:
        refusal = groups.create(spec, dry_run=True)
        assert all(word in refusal for word in words), (spec, refusal)

    far = {"elections": [{"name": "e" * 16}], "ports": [{**HTTP, "election": "e" * 16}]}
    assert "55 characters" in groups.create(far, "n" * 40) and not groups.create(far, "n" * 39)
    assert all("metadata.name" in groups.create({}, name) for name in ("n" * 41, "a.b", "9lives"))
    assert "ambiguous" in groups.create({"jobs": [job(QUARTZ[0])]}, status={"token": 1})


def test_a_good_spec_is_admitted_and_makes_a_service_that_is_admitted_too(groups):
    for spec in ADMITTED:
        assert groups.create(spec, dry_run=True) == "", spec
        parsed = GroupSpec.model_validate(groups.last["spec"])
        if parsed.ports:
            ports = [port.service_port(gated=True) for port in parsed.ports]
            service = {"metadata": {"name": "app"}, "spec": parsed.service.service_fields() | {"ports": ports}}
            path = f"/api/v1/namespaces/{groups.namespace}/services?dryRun=All&fieldValidation=Strict"
            status, answer = groups.server.request("POST", path, service)
            assert status == 201, answer
            assert member_refusal(groups, parsed) == ""
    assert "leaseDuration" not in groups.last["spec"]


def test_any_spec_that_is_admitted_gives_a_roster_and_a_member(api_server):
    groups, members = Groups(api_server), 0
    for spec in odd_specs("LeadershipGroup", 150):
        if groups.create(spec, dry_run=True):
            continue
        parsed = GroupSpec.model_validate(groups.last["spec"])
        roster = parsed.applied_to(Roster())
        assert decode(encode(roster), Roster) == roster
        try:
            refusal = member_refusal(groups, parsed)
        except InjectionError as error:
            assert "\n" not in str(error)
        else:
            assert refusal == "", spec
            members += 1
    assert members >= 20


def test_a_group_cannot_move_to_another_store(groups):
    def editing(name, **spec):
        return groups.patch(name, spec=spec)

    assert groups.create({"ensemble": ZOOKEEPER}, "outside") == ""
    assert "backend cannot change" in editing("outside", ensemble=None)
    assert "backend cannot change" in editing("outside", ensemble={"backend": "Raft", "external": None})
    assert "external cannot be added or removed" in editing("outside", ensemble={"external": None})
    assert "chroot" in editing("outside", ensemble={"external": {"connect": "zk.invalid/two"}})
    assert "ensembleRef" in editing("outside", ensemble=None, ensembleRef={"name": "outside"})
    assert editing("outside", ensemble={"external": {"connect": "other.invalid:2181/one/"}}) == ""
    assert groups.create({"ensembleRef": {"name": "one"}}, "sharing") == ""
    assert "spec.ensembleRef" in editing("sharing", ensembleRef={"name": "another"})
    assert "spec.ensembleRef" in editing("sharing", ensembleRef={"namespace": "another"})
    assert groups.create({"ensembleRef": AWAY}, "away") == ""
    assert "spec.ensembleRef" in editing("away", ensembleRef={"namespace": "another"})
    assert "spec.ensembleRef" in editing("away", ensembleRef={"namespace": None})

    assert groups.create({}, "bound") == groups.patch("bound/status", status={"ensemble": AWAY | {"own": False}}) == ""
    assert "cannot be added" in editing("bound", ensemble={})
    for change in (None, {"name": "another"}, {"namespace": "another"}):
        assert "cannot change" in groups.patch("bound/status", status={"ensemble": change})


def test_what_the_last_release_stored_stays_valid_and_editable(each_api_server):
    # In an API group of its own, since the server is shared. Only 1.34 takes the release's CEL rules, so they are cut.
    api_group, definitions = "stored.tenure.dev", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    groups, name = Groups(each_api_server, api_group), f"leadershipgroups.{api_group}"
    released = next(yaml.safe_load_all((release_source() / "crds/tenure.yaml").read_text()))
    released = json.loads(json.dumps(released), object_hook=lambda node: node | _no_rules(node))
    released["metadata"]["name"], released["spec"]["group"] = name, api_group
    assert each_api_server.request("POST", definitions, released)[0] == 201
    wait_for(lambda: each_api_server.request("GET", groups.path)[0] == 200, "the release's CRD to be served")

    jobs = [job(schedule, name=f"j{n}") for n, schedule in enumerate(QUARTZ)]
    health = {"httpGet": {"port": "web", "path": "/up?x=1"}, "period": "100ms", "failureThreshold": 100}
    resources = {"limits": {"cpu": "1", "example.com/gpu": 1}}
    stored = LARGEST | {"jobs": jobs, "health": health, "agent": {"resources": resources}, "ensemble": ZOOKEEPER}
    assert groups.create(stored) == groups.patch("app/status", status={"token": 1}) == ""
    before = groups.last["spec"]

    upgrade = {"spec": {"versions": crds.definitions()[0]["spec"]["versions"]}}
    status, answer = each_api_server.request(
        "PATCH", f"{definitions}/{name}", upgrade, content_type="application/merge-patch+json"
    )
    assert status == 200, answer
    wait_for(lambda: groups.create({"jobs": jobs}, "new", dry_run=True), "the new rules to apply")

    assert groups.patch("app", metadata={"finalizers": ["tenure.dev/test"]}) == ""
    assert (groups.last["spec"], groups.last["metadata"]["generation"]) == (before, 1)
    assert groups.patch("app/status", status={"token": 2}) == ""
    edited = [jobs[0] | {"timeout": "5s"}, *jobs[1:], job()]
    assert groups.patch("app", spec={"drainTimeout": "9s", "jobs": edited}) == ""
    assert "ambiguous" in groups.patch("app", spec={"jobs": [*jobs, job(QUARTZ[0])]})
    assert "ambiguous" in groups.patch("app", spec={"jobs": [jobs[0] | {"schedule": "0 0 12 ? * 3"}]})
    assert groups.patch("app", spec={"jobs": [jobs[0] | {"schedule": "0 0 12 ? * MON"}]}) == ""


def _no_rules(node):
    return {"x-kubernetes-validations": []} if "x-kubernetes-validations" in node else {}
