"""Set a machine up once, try each candidate in a fork of its own, and keep the best."""

import asyncio
from contextlib import AsyncExitStack

from sandtree import AsyncClient, AsyncSandbox

# A model would write these: each should print the largest of the numbers that it reads.
CANDIDATES = ["tail -n 1", "sort | tail -n 1", "sort -n | tail -n 1"]
CASES = {"1\n2\n": "2\n", "5\n3\n": "5\n", "10\n9\n": "10\n"}


async def score(box: AsyncSandbox, candidate: str) -> int:
    await box.files.write("project/largest.sh", candidate)
    passed = 0
    for numbers, largest in CASES.items():
        result = await box.run(["sh", "largest.sh"], cwd="project", stdin=numbers)
        passed += result.stdout == largest
    return passed


async def main() -> None:
    async with AsyncClient() as client, client.create("base") as box, AsyncExitStack() as cleanup:
        await box.files.make_folder("project")
        forks = [await cleanup.enter_async_context(fork) for fork in await box.fork(len(CANDIDATES))]
        scores = await asyncio.gather(*map(score, forks, CANDIDATES))
        print(f"Scores out of {len(CASES)}: {scores}")

        # The forks share the first sandbox's tree, so it can take on the winner's whole state.
        best = await forks[scores.index(max(scores))].snapshot()
        cleanup.push_async_callback(client.delete_snapshot, best)
        await box.rollback(best)
        print("Kept:", await box.files.read_text("project/largest.sh"))


asyncio.run(main())
