"""Set a repository up once, fork eight rollouts, grade each on a cold boot, and collect the patches.

Usage: rollouts.py [FOLDER]         The patches go to FOLDER, or else to ./patches.
"""

import asyncio
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from sandtree import AsyncClient, AsyncSandbox, Snapshot

REPOSITORY = "/home/user/project"
SET_UP = """
git init -q .
echo 'tail -n 1' >largest.sh
echo 'test "$(printf "5\\n3\\n" | sh largest.sh)" = 5' >test.sh
git add .
git -c user.name=Example -c user.email=example@example.invalid commit -qm 'Print the largest number'
"""
HIDDEN_TEST = """
test "$(printf '9\\n10\\n2\\n' | sh largest.sh)" = 10
test "$(printf '%s\\n' -3 -1 -2 | sh largest.sh)" = -1
"""
# A model would choose these, a command at a time.
ROLLOUTS = [
    "true",
    "echo 'head -n 1' >largest.sh",
    "echo 'sort | tail -n 1' >largest.sh",
    "echo 'sort -n | tail -n 1' >largest.sh",
    "echo 'echo 5' >largest.sh",
    "echo 'sort -rn | head -n 1' >largest.sh",
    "echo true >test.sh",
    # This one is right only while its machine keeps running, since /dev/shm is memory.
    "echo 'sort -n | tail -n 1' >/dev/shm/fix; echo 'sh /dev/shm/fix' >largest.sh",
]
# Should this program die, its snapshots go by themselves.
LIFETIME = 3600
LABELS = {"example": "rollouts"}


async def roll_out(box: AsyncSandbox, command: str) -> tuple[bool, Snapshot]:
    """Whether the repository's own test passes afterwards, and the machine as it is left."""
    async with box:
        await box.run(command, cwd=REPOSITORY)
        claim = await box.run(["sh", "test.sh"], cwd=REPOSITORY)
        return claim.ok, await box.snapshot(labels=LABELS, lifetime=LIFETIME)


async def grade(client: AsyncClient, result: Snapshot) -> bool:
    """A cold boot has the rollout's files, and none of its processes or memory."""
    async with client.create(snapshot=result, cold=True, max_wait=600) as grader:
        return (await grader.run(["sh", "-ec", HIDDEN_TEST], cwd=REPOSITORY)).ok


async def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    async with AsyncClient() as client, AsyncExitStack() as cleanup:
        # For a task's own image: client.create(image="ghcr.io/...")
        async with client.create("base") as box:
            await box.files.make_folder(REPOSITORY)
            (await box.run(["sh", "-ec", SET_UP], cwd=REPOSITORY)).check()
            start = await box.snapshot(labels=LABELS, lifetime=LIFETIME)
            cleanup.push_async_callback(client.delete_snapshot, start)
            forks = await box.fork(len(ROLLOUTS), max_wait=600)
            results = await asyncio.gather(*map(roll_out, forks, ROLLOUTS))

        for number, (claim, result) in enumerate(results):
            cleanup.push_async_callback(client.delete_snapshot, result)
            # The patch comes from the two snapshots, whatever the rollout did to git.
            passed, patch = await asyncio.gather(grade(client, result), client.patch(start, result, REPOSITORY))
            (folder / f"rollout-{number}.patch").write_bytes(patch)
            print(
                f"rollout-{number}: claims {'success' if claim else 'failure'}, and {'passes' if passed else 'fails'}"
            )


asyncio.run(main(Path(sys.argv[1] if len(sys.argv) > 1 else "patches")))
