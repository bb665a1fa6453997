"""The Ray Serve application. Ray listens on every interface, so it runs with only loopback."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import Mock

import pytest

from boxrt import InputError

# A PID namespace too, so that no process outlives the test.
UNSHARE_COMMAND = "unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"


def test_killing_a_replica_loses_no_job(tmp_path):
    if (
        "CI" not in os.environ
        and subprocess.run(" ".join([*UNSHARE_COMMAND, "ip link"]), shell=True).returncode
    ):
        pytest.skip("needs unshare, ip and user namespaces")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud this is
    with TemporaryDirectory() as short_directory:  # for the paths of Unix sockets
        environment = os.environ | {
            "HOME": str(tmp_path),
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by a public one
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # or tests that run in parallel starve the replicas
            "TMPDIR": short_directory,
        }
        script = 'ip link set lo up && "$0" -m support.run_ray_cluster'
        process = subprocess.run(
            [*UNSHARE_COMMAND, "sh", "-c", script, sys.executable],
            env=environment,
            capture_output=True,
            text=True,
            timeout=400,
        )
    assert process.returncode == 0, process.stderr[-6000:]
    assert "all checks passed" in process.stdout, process.stderr[-6000:]
    assert "retrying its job on another" in process.stderr
    assert "there is no such job" not in process.stderr
    assert "width: got 60" not in process.stderr


def test_cluster_requires_an_api_key_and_one_gpu_per_replica(monkeypatch):
    from boxrt.serve.cluster import build

    monkeypatch.delenv("BOXRT_API_KEY", raising=False)
    with pytest.raises(InputError, match="set BOXRT_API_KEY"):
        build({})
    monkeypatch.setenv("BOXRT_API_KEY", "k")
    application = build({"replicas": "3", "warm": "8x8x1,16x8"})  # `serve run` passes text
    assert application._bound_deployment.init_args[0].warm == ((8, 8, 1), (16, 8, None))
    for _ in "job manager", "model workers":
        application = application._bound_deployment.init_args[1]
    models = application._bound_deployment
    assert (models.num_replicas, models.ray_actor_options["num_gpus"]) == (3, 1)


@pytest.fixture
def fake_ray(monkeypatch):
    """A `Cluster`, and mocks of the `ray` and `serve` modules that it starts."""
    from boxrt.serve import cluster

    service = cluster.Cluster(cluster.ClusterSettings(api_key="k"), "127.0.0.1", 0)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setattr(cluster, "ray", ray := Mock())
    monkeypatch.setattr(cluster, "serve", serve := Mock())
    return service, ray, serve


def test_ray_starts_with_usage_reporting_disabled(fake_ray):
    from ray._common.usage.usage_lib import usage_stats_enabled

    service, ray, serve = fake_ray
    states = []
    ray.init.side_effect = lambda **_: states.append(usage_stats_enabled())
    serve.status.return_value.proxies = {}
    with service:
        assert states == [False]


def test_running_serve_instance_is_left_untouched(fake_ray):
    service, _, serve = fake_ray
    serve.status.return_value.proxies = {"node": "HEALTHY"}
    with pytest.raises(InputError, match="already running"), service:
        pass
    serve.shutdown.assert_not_called()
