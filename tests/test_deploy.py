import json
import os
import shlex
import subprocess

import botocore.session
import dask
import pytest
import yaml
from botocore.validate import validate_parameters
from dask.utils import parse_bytes
from distributed import Client, LocalCluster

from tests.helpers import ROOT, WSI_COMMAND, send_request
from tests.servers import FileHandler, serve_directory

KUBERNETES_SPEC = yaml.safe_load((ROOT / "deploy/kubernetes.yaml").read_text())["spec"]


class UnavailableHandler(FileHandler):
    def get_error_status(self):
        return 503

    do_PUT = FileHandler.do_GET


@pytest.fixture
def unavailable_server(tmp_path):
    """The URL of a server that answers every request with 503."""
    with serve_directory(tmp_path, UnavailableHandler) as server:
        yield server.url


@pytest.mark.parametrize(
    ("name", "operation"), [("definition", "RegisterJobDefinition"), ("job", "SubmitJob")]
)
def test_aws_batch_files_match_the_api_schema(name, operation):
    shape = (
        botocore.session.get_session()
        .get_service_model("batch")
        .operation_model(operation)
        .input_shape
    )
    request = json.loads((ROOT / f"deploy/aws-batch-{name}.json").read_text())
    validate_parameters(request, shape)
    if "arrayProperties" in request:
        assert request["parameters"]["shards"] == str(request["arrayProperties"]["size"])


def test_kubernetes_service_exposes_the_scheduler_http_port():
    scheduler = KUBERNETES_SPEC["scheduler"]
    (container,) = scheduler["spec"]["containers"]
    (service_port,) = [
        port for port in scheduler["service"]["ports"] if port["name"] == "http-dashboard"
    ]
    (container_port,) = [
        port for port in container["ports"] if port["name"] == service_port["targetPort"]
    ]
    assert f":{container_port['containerPort']}" in container["args"]


def test_kubernetes_worker_may_use_the_memory_of_its_pod():
    worker = KUBERNETES_SPEC["worker"]
    (container,) = worker["spec"]["containers"]
    memory_limit = container["args"][container["args"].index("--memory-limit") + 1]
    assert parse_bytes(memory_limit) == parse_bytes(container["resources"]["limits"]["memory"])


def get_batch_action(job_path, **variables):
    """Run one shard with the job definition's command. Return its exit code and Batch's action."""
    definition = json.loads((ROOT / "deploy/aws-batch-definition.json").read_text())
    substitutions = {"Ref::job": str(job_path), "Ref::shards": "1"}
    command = [
        substitutions.get(word, word).replace("exec wsi", f"exec {shlex.join(WSI_COMMAND)}")
        for word in definition["containerProperties"]["command"]
    ]
    variables |= {"AWS_BATCH_JOB_ARRAY_INDEX": "0", "WSI_RETRY_SECONDS": "0"}
    exit_code = subprocess.run(command, env=os.environ | variables).returncode
    actions = {
        int(rule["onExitCode"]): rule["action"]
        for rule in definition["retryStrategy"]["evaluateOnExit"]
    }
    # Batch retries a job that matches no rule.
    return exit_code, actions.get(exit_code, "RETRY")


def write_job_file(directory, inputs, out="out"):
    path = directory / "job.toml"
    path.write_text(f'command = "nuclei"\ninputs = "{inputs}"\nout = "{out}"\nno_report = true')
    return path


def test_aws_batch_does_not_retry_a_corrupt_slide(cli_runner, tmp_path):
    (tmp_path / "a.svs").write_text("not a slide")
    job_path = write_job_file(tmp_path, "a.svs")
    assert get_batch_action(job_path) == (3, "EXIT")
    assert cli_runner("run", job_path).returncode == 1


def test_aws_batch_retries_an_outage_of_the_result_store(tmp_path, unavailable_server):
    job_path = write_job_file(tmp_path, "a.svs", out="s3://lab/out")
    variables = {"AWS_ENDPOINT_URL": unavailable_server, "AWS_MAX_ATTEMPTS": "1"}
    assert get_batch_action(job_path, **variables) == (1, "RETRY")


def test_kubernetes_scheduler_answers_the_requests_of_the_operator():
    scheduler = KUBERNETES_SPEC["scheduler"]
    (container,) = scheduler["spec"]["containers"]
    config = dask.config.collect_env({item["name"]: item["value"] for item in container["env"]})
    routes = config["distributed"]["scheduler"]["http"]["routes"]
    with (
        dask.config.set({"distributed.scheduler.http.routes": routes}),
        LocalCluster(
            n_workers=2,
            processes=False,
            security=True,
            protocol="tls://",
            host="127.0.0.1",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        url = f"http://127.0.0.1:{cluster.scheduler.http_server.port}"
        status, content = send_request(f"{url}/api/v1/adaptive_target")
        assert (status, json.loads(content)) == (200, {"workers": 0})
        status, content = send_request(f"{url}/api/v1/retire_workers", {"n": 1})
        (retired_worker,) = json.loads(content).values()
        assert (status, len(client.nthreads())) == (200, 1)
        assert retired_worker["name"] in (0, 1)
        assert send_request(f"{url}/info/main/logs.html")[0] == 404


def test_kubernetes_scheduler_requires_a_policy_that_restricts_its_http_port():
    scheduler = KUBERNETES_SPEC["scheduler"]
    policy, config_map = yaml.safe_load_all(
        (ROOT / "deploy/kubernetes-network-policy.yaml").read_text()
    )
    (container,) = scheduler["spec"]["containers"]
    assert container["envFrom"] == [{"configMapRef": config_map["metadata"]}]
    assert policy["spec"]["podSelector"]["matchLabels"] == scheduler["service"]["selector"]
    is_restricted = {
        port["port"]: "from" in rule for rule in policy["spec"]["ingress"] for port in rule["ports"]
    }
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert is_restricted == {ports["tcp-comm"]: False, ports["http-dashboard"]: True}


def test_aws_batch_retries_an_outage_of_the_slide_store(tmp_path, unavailable_server):
    job_path = write_job_file(tmp_path, f"{unavailable_server}/a.svs")
    assert get_batch_action(job_path) == (1, "RETRY")
