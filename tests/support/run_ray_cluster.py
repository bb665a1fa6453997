"""Runs a cluster, kills replicas and stops it. Only for a network namespace with just loopback."""

import os
import signal
import socket
import sys
import time
import traceback
from functools import partial
from threading import Thread

import psutil
import ray

from boxrt import cli
from boxrt.serve.cluster import Cluster
from support.clients import (
    FAST_OPTIONS,
    SLOW_OPTIONS,
    create_client,
    submit_job,
    wait_for_job,
    wait_for_status,
    wait_until,
)

URL = "http://127.0.0.1:8000"


def find_replicas(deployment):
    processes = psutil.Process().children(recursive=True)
    return [x for x in processes if f"ServeReplica:boxrt:{deployment}" in get_command_line(x)]


def get_command_line(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def download_video(client, job_id):
    assert (job := wait_for_job(client, job_id))["status"] == "completed", job
    return client.get(f"/v1/videos/{job_id}/content").raise_for_status().content


def check_api_matches_local_server(client):
    assert client.get("/").status_code == 200
    assert client.get("/v1/videos", headers={"Authorization": ""}).status_code == 401
    rejected = client.post("/v1/videos", data=FAST_OPTIONS | {"size": "60x64"}).json()
    assert rejected["error"]["message"].startswith("width: got 60")
    assert client.get("/v1/videos/absent").status_code == 404
    job_id = submit_job(client, FAST_OPTIONS | {"seed": 1})
    sync_response = client.post("/v1/videos/sync", data=FAST_OPTIONS | {"seed": 1})
    assert download_video(client, job_id) == sync_response.content
    partial_response = client.get(f"/v1/videos/{job_id}/content", headers={"Range": "bytes=0-1"})
    assert (partial_response.status_code, partial_response.content) == (
        206,
        sync_response.content[:2],
    )
    other_key = {"Authorization": "Bearer other"}
    assert client.get(f"/v1/videos/{job_id}", headers=other_key).status_code == 404
    return job_id


def check_cancel_stops_model(client):
    job_id = submit_job(client, SLOW_OPTIONS | {"num_inference_steps": 900})
    wait_for_status(client, job_id, "in_progress")
    client.delete(f"/v1/videos/{job_id}").raise_for_status()
    models = find_replicas("Model")

    def is_idle():
        before = sum(model.cpu_times().user for model in models)
        time.sleep(0.5)
        return sum(model.cpu_times().user for model in models) - before < 0.05

    wait_until(is_idle)  # the video would take longer than the timeout


def check_jobs_survive_replica_crash_and_shutdown(client):
    # This takes the killed replica's CPU, so that Ray does not load the model a third time.
    ray.util.placement_group([{"CPU": 1}])
    fields = FAST_OPTIONS | {"num_inference_steps": 20}
    killed_replica, _ = find_replicas("Model")
    job_ids = [submit_job(client, fields) for _ in range(6)]  # Ray gives each replica half
    killed_replica.send_signal(signal.SIGKILL)
    job_ids.append(submit_job(client))
    os.kill(os.getpid(), signal.SIGTERM)
    wait_until(lambda: "shutting down" in client.get("/ready").text)
    assert client.post("/v1/videos", data=FAST_OPTIONS).status_code == 503
    assert len({download_video(client, job_id) for job_id in job_ids}) == 7


def check_results_survive_ingress_crash(client, job_id):
    before = download_video(client, job_id)
    find_replicas("Ingress")[0].send_signal(signal.SIGKILL)
    wait_until(lambda: client.get("/ready").status_code == 200)
    assert all(download_video(client, job_id) == before for _ in range(5))


def run_checks():
    try:
        with create_client(URL, "k") as client:
            wait_until(lambda: client.get("/ready").status_code == 200)
            job_id = check_api_matches_local_server(client)
            check_cancel_stops_model(client)
            check_results_survive_ingress_crash(client, job_id)
            check_jobs_survive_replica_crash_and_shutdown(client)
        print("all checks passed", flush=True)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # the main thread is still serving


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    ray.init = partial(
        ray.init, address="local", num_cpus=2, resources={"TPU": 0}, object_store_memory=100 * 2**20
    )
    flags = "--model shapes --device cpu --replicas 2 --warm 8x8x1 --api-key k --api-key other"
    checks, load_model = Thread(target=run_checks), Cluster.load_model
    Cluster.load_model = lambda cluster: (load_model(cluster), checks.start())
    sys.argv[1:] = "serve", *flags.split(), "--drain-seconds", "600", "--max-steps", "900"
    cli.main()


if __name__ == "__main__":
    main()
