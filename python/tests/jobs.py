"""The agent's HTTP routes, and a small project whose check is quick under emulation."""

import base64
import io
import json
import tarfile

import httpx

CHECK = "sh tests/run"
PROJECT = {
    "largest": "head -n 1\n",
    "tests/run": """
        failed=0
        try() { if [ "$(printf "$1" | sh largest)" = $2 ]; then echo ok 1; else echo not ok 1 $2; failed=1; fi; }
        try '5\\n' 5; try '1\\n2\\n' 2; try '9\\n10\\n' 10
        exit $failed
    """,
}
BETTER = "echo 'tail -n 1 | cut -c1' >largest"
FIX = "echo 'sort -n | tail -n 1' >largest"


def archive(files) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, text in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(text.encode())
            tar.addfile(info, io.BytesIO(text.encode()))
    return packed.getvalue()


class Jobs(httpx.Client):
    def __init__(self, url, token):
        super().__init__(base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=600, trust_env=False)

    def schedule(self, files=PROJECT, **fields) -> str:
        project = {"archive": base64.b64encode(archive(files)).decode()}
        job = {"task": "Fix it.", "template": "base", "check": CHECK, "project": project, **fields}
        answer = self.post("/schedule", json=job)
        assert answer.status_code == 200, answer.text
        return answer.json()["job_id"]

    def status(self, id) -> dict:
        return self.get(f"/status/{id}").raise_for_status().json()

    def events(self, id, **headers) -> list[dict]:
        """Up to the job's end."""
        lines = self.get(f"/events/{id}", headers=headers).raise_for_status().text.splitlines()
        return [json.loads(line[5:]) for line in lines if line.startswith("data:")]

    def finish(self, id) -> dict:
        events = self.events(id)
        return {**self.status(id), "events": events}

    def run(self, **fields) -> dict:
        return self.finish(self.schedule(**fields))
