import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tenure.cli.operator import command as operator_command

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/tenure"
MONITORING = "monitoring={}".format(json.dumps({"podMonitor": True, "rules": True, "dashboard": True}))


def template(*flags):
    command = ["helm", "template", "tenure", CHART, "--namespace", "system", "--kube-version", "1.29.0", *flags]
    return subprocess.run(command, capture_output=True, text=True)


def render(*flags):
    done = template(*flags)
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.load_all(done.stdout, yaml.CSafeLoader) if each]


def only(objects, kind):
    (found,) = (each for each in objects if each["kind"] == kind)
    return found


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def everything():
    return render("--set-json", MONITORING, "--set-json", 'imagePullSecrets=["one", {"name": "two"}]')


def test_it_renders_the_same_bytes_each_time_and_no_secret():
    first, second = template(), template()
    assert first.stdout == second.stdout
    assert "kind: Secret" in first.stdout and not re.search(r"^\s*(caBundle|data|stringData):", first.stdout, re.M)


def test_a_misspelt_value_is_refused_by_name():
    done = template("--set", "watchNamespace=billing")
    assert done.returncode and "watchNamespace" in done.stderr


@pytest.mark.parametrize(("lifetime", "works"), [("29s", False), ("0.5m", True), ("87600h", True), ("87600h1s", False)])
def test_a_lifetime_that_the_operator_would_refuse_is_refused_at_install(lifetime, works):
    done = template("--set", f"certificateLifetime={lifetime}")
    assert (done.returncode == 0, "certificateLifetime must be" in done.stderr) == (works, not works)


def test_the_operator_reads_every_variable_that_the_chart_sets(everything):
    pod = only(everything, "Deployment")["spec"]["template"]["spec"]
    variables = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
    assert set(variables) - {"TMPDIR"} <= {option.envvar for option in operator_command.params}
    assert variables["TENURE_IMAGE_PULL_SECRETS"] == "one,two"
    assert pod["imagePullSecrets"] == [{"name": "one"}, {"name": "two"}]


@pytest.mark.parametrize(
    ("values", "message"),
    [("webhookPort=8080", "must differ"), ("hostNetwork=true,webhookPort=10250", "10250 is the kubelet's")],
)
def test_a_port_that_the_operator_could_not_listen_on_is_refused_at_install(values, message):
    done = template("--set", values)
    assert done.returncode and message in done.stderr


def test_in_the_hosts_network_it_uses_the_chosen_ports_and_cluster_dns_and_rolls_without_a_spare_node():
    deployment = only(render("--set", "hostNetwork=true,webhookPort=9555,statusPort=9556"), "Deployment")["spec"]
    pod = deployment["template"]["spec"]
    (container,) = pod["containers"]
    variables = {each["name"]: each["value"] for each in container["env"]}
    assert (pod["hostNetwork"], pod["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    assert {port["name"]: port["containerPort"] for port in container["ports"]} == {"webhook": 9555, "metrics": 9556}
    assert (variables["TENURE_WEBHOOK_PORT"], variables["TENURE_STATUS_PORT"]) == ("9555", "9556")
    assert deployment["strategy"]["rollingUpdate"]["maxSurge"] == 0


def test_its_pods_leave_the_user_to_openshift_and_have_no_volume_that_blocks_a_drain(everything):
    for kind in ("Deployment", "Job"):
        pod = only(everything, kind)["spec"]["template"]["spec"]
        assert not re.search("runAsUser|runAsGroup|fsGroup|seLinux|supplementalGroups|emptyDir", json.dumps(pod))


def test_every_image_of_the_chart_and_the_examples_names_its_registry(everything):
    """CRI-O refuses a short name, which other runtimes look up on Docker Hub."""
    (container,) = only(everything, "Deployment")["spec"]["template"]["spec"]["containers"]
    images = [each["value"] for each in container["env"] if each["name"].endswith("_IMAGE")]
    for file in (ROOT / "examples").rglob("*.yaml"):
        images += re.findall(r"\bimage: *(\S+)", file.read_text())
    assert len(images) > 2
    assert [image for image in images if not re.match(r"[\w-]+\.[\w.-]+/", image)] == []


def test_a_numeric_tag_stays_as_it_was_typed():
    pod = only(render("--set-json", "image.tag=20260101"), "Deployment")["spec"]["template"]["spec"]
    assert pod["containers"][0]["image"] == "docker.io/library/tenure:20260101"


def test_crds_are_upgraded_with_the_release_and_outlive_it(everything):
    crds = [each for each in everything if each["kind"] == "CustomResourceDefinition"]
    generated = yaml.load_all((ROOT / "crds/tenure.yaml").read_text(), yaml.CSafeLoader)
    assert [crd["spec"] for crd in crds] == [crd["spec"] for crd in generated]
    assert [crd["metadata"]["annotations"]["helm.sh/resource-policy"] for crd in crds] == ["keep", "keep"]


def test_a_namespace_list_leaves_no_right_to_pods_or_secrets_elsewhere():
    objects = render("--set", "watchNamespaces={a,b}")
    everywhere = {r for o in objects if o["kind"] == "ClusterRole" for rule in o["rules"] for r in rule["resources"]}
    assert everywhere == {"leadershipgroups", "ensembles", "mutatingwebhookconfigurations", "nodes", "namespaces"}
    assert {each["metadata"]["namespace"] for each in objects if each["kind"] == "Role"} == {"a", "b", "system"}


def test_the_shared_ensemble_is_a_setting_of_the_operator_and_its_namespace_is_served():
    objects = render("--set", "watchNamespaces={a},sharedEnsemble.enabled=true,sharedEnsemble.spec.replicas=5")
    (container,) = only(objects, "Deployment")["spec"]["template"]["spec"]["containers"]
    variables = {each["name"]: each["value"] for each in container["env"]}
    assert (variables["TENURE_SHARED_ENSEMBLE"], variables["TENURE_WATCH_NAMESPACES"]) == ('{"replicas":5}', "a,system")
    roles = [each["metadata"] for each in objects if each["kind"] == "Role"]
    assert {each["namespace"] for each in roles if each["name"] == "tenure"} == {"a", "system"}
    assert "Ensemble" not in {each["kind"] for each in objects}


def test_alerts_fire_for_a_leaderless_group_but_not_for_an_empty_one_or_on_one_replicas_word(everything, tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(only(everything, "PrometheusRule")["spec"]))
    promtool("check", "rules", tmp_path / "rules.yaml")

    groups = {"down": ((0, 0), 3), "empty": ((0, 0), 0), "disputed": ((0, 1), 3)}
    series = []
    for group, (views, members) in groups.items():
        for pod, view in enumerate(views):
            labels = f'namespace="shop",group="{group}",pod="{pod}"'
            series.append({"series": f'tenure_election_has_leader{{{labels},election="main"}}', "values": f"{view}x5"})
            series.append({"series": f"tenure_group_members{{{labels}}}", "values": f"{members}x5"})
    fired = {"labels": '{group="down"}', "value": 1}
    check = {"expr": 'sum by (group) (ALERTS{alertstate="firing"})', "eval_time": "3m", "exp_samples": [fired]}
    case = {"rule_files": ["rules.yaml"], "tests": [{"interval": "1m", "input_series": series}]}
    case["tests"][0]["promql_expr_test"] = [check]
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(case))
    promtool("test", "rules", tmp_path / "test.yaml")


def test_every_query_of_the_dashboard_parses(everything, tmp_path):
    dashboard = json.loads(only(everything, "ConfigMap")["data"]["tenure.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(queries)]
    assert rules
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yaml")
