"""Jobs follow their tenant's quota and its deletion."""

import socket
import sqlite3
import threading
from contextlib import closing

import httpx
import pytest
from jobs import BETTER, Jobs
from scripted_model import shell
from services import files_with, new_token, tenant_call
from support import eventually


def listed(jobs):
    return [job["job_id"] for job in jobs.get("/jobs").raise_for_status().json()["jobs"]]


def failed_job(jobs, task="Fix it."):
    """One that needs no sandbox."""
    return jobs.run(task=task, template="absent")["job_id"]


@pytest.mark.full
@pytest.mark.usefixtures("within_one_day")
def test_a_changed_quota_of_tokens_applies_to_a_running_job_and_to_new_ones(agent, model, unique):
    def script(asked):
        tenant_call("UpdateTenant", unique, quota={"model_tokens_per_day": 10})
        return shell(BETTER)

    model.script = script
    with Jobs(agent.url, new_token(tenant=unique)) as jobs:
        job = jobs.run(check=None)
        assert ("quota of 10 model tokens" in job["error"], len(model.asked)) == (True, 1), job["error"]
        assert jobs.post("/schedule", content="Fix it.").status_code == 429
        tenant_call("UpdateTenant", unique, reset=True)
        assert "absent" in jobs.status(failed_job(jobs))["error"]

    tenant_call("DeleteTenant", unique)
    tenant_call("CreateTenant", unique, quota={"model_tokens_per_day": 10})
    with Jobs(agent.url, new_token(tenant=unique)) as jobs:
        assert listed(jobs) == [] and failed_job(jobs), "the new tenant has spent nothing"


def test_a_deleted_tenants_jobs_stop_and_leave_nothing_on_the_disk(agent, jobs, model, unique):
    folder, key, secret = agent.home / "agent", new_token(tenant=unique), f"zq{unique[::-1]}"
    hanging, over = threading.Event(), threading.Event()

    def script(asked):
        if not asked.calls:
            return shell(f"echo {secret}")
        hanging.set()
        over.wait(600)
        return "Late."

    model.script = script
    kept, url = failed_job(jobs), httpx.URL(agent.url)
    with Jobs(agent.url, key) as doomed, socket.create_connection((url.host, url.port)) as stalled:
        ids = [failed_job(doomed, secret), doomed.schedule(task=secret, check=None), doomed.schedule(task=secret)]
        assert hanging.wait(600)
        assert [doomed.status(id)["status"] for id in ids] == ["error", "running", "pending"]
        head = f"POST /schedule HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\nContent-Length: 999999\r\n"
        form = '--b\r\nContent-Disposition: form-data; name="project"\r\n\r\n' + secret * 1000
        stalled.sendall(f"{head}Content-Type: multipart/form-data; boundary=b\r\n\r\n{form}".encode())
        eventually(lambda: any(path.name.startswith(".tmp") for path in files_with(secret, folder)))

        tenant_call("DeleteTenant", unique)
        eventually(lambda: not any(files_with(text, folder) for text in [secret, unique, *ids]))
        assert not any((folder / id).exists() for id in ids)

    # One job runs at a time, and the model has not answered the deleted one.
    assert {failed_job(jobs), kept} <= set(listed(jobs)) and len(model.asked) == 2
    over.set()


def test_a_worker_that_was_down_erases_the_deleted_tenant_and_no_other(agent, jobs, unique):
    folder, unregistered = agent.home / "agent", f"u{unique[1:]}"
    with Jobs(agent.url, new_token(tenant=unique)) as doomed:
        erased, kept = failed_job(doomed), failed_job(jobs)
    agent.stop()
    # As after an upgrade: the jobs have the earlier format, and the daemon has never heard of one's tenant.
    with closing(sqlite3.connect(folder / "jobs.db", isolation_level=None)) as db:
        db.execute("UPDATE jobs SET tenant = ? WHERE id = ?", (unregistered, kept))
        db.execute("PRAGMA user_version = 2")
    tenant_call("DeleteTenant", unique)
    key = new_token(tenant=unique)
    assert files_with(erased, folder)
    agent.start()

    with Jobs(agent.url, key) as new:
        assert (listed(new), new.get(f"/status/{erased}").status_code) == ([], 404)
        own = failed_job(new)
    eventually(lambda: not files_with(erased, folder) and not (folder / erased).exists())
    with Jobs(agent.url, new_token(tenant=unregistered)) as old:
        assert listed(old) == [kept]

    # The next start hears of that deletion again, before it hears of this one.
    agent.stop()
    tenant_call("DeleteTenant", unregistered)
    agent.start()
    eventually(lambda: not files_with(kept, folder))
    with Jobs(agent.url, key) as new:
        assert listed(new) == [own]
