"""The alerts for a group with hooks, as Prometheus evaluates them."""

import yaml

from tests.support.versions import ROOT
from tests.unit.test_chart import promtool


def test_a_lasting_wait_for_data_or_failing_hook_fires_and_a_brief_one_does_not(tmp_path):
    samples = {"lasting": "1x60", "brief": "0x58 1 1", "healthy": "0x60"}
    series = [
        {"series": f'tenure_group_{metric}{{namespace="shop",group="{group}"}}', "values": values}
        for metric in ("promotion_blocked", "failing_hooks")
        for group, values in samples.items()
    ]
    fired = [
        {"labels": f'{{alertname="{name}",group="lasting"}}', "value": 1}
        for name in ("TenurePromotionBlocked", "TenureHookFailing")
    ]
    query = 'sum by (alertname, group) (ALERTS{alertstate="firing",group!=""})'
    check = {"expr": query, "eval_time": "10m", "exp_samples": fired}
    case = {"interval": "10s", "input_series": series, "promql_expr_test": [check]}
    rules = str(ROOT / "charts/tenure/files/alerts.yaml")
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [rules], "evaluation_interval": "10s", "tests": [case]})
    )
    promtool("test", "rules", tmp_path / "test.yaml")
