"""For test_harbor.py, under Harbor's Python: its CLI, kept to loopback, and an agent that tries the environment."""

import sys

import loopback
from harbor.agents.nop import NopAgent


class Probe(NopAgent):
    async def run(self, instruction, environment, context):
        async def says(command, **options):
            result = await environment.exec(command, **options)
            return result.return_code, result.stdout, result.stderr

        assert await says("whoami; pwd; echo $TASK >&2; exit 3") == (3, "app\n/work\n", "set\n")
        assert await says("echo $(whoami) $PWD $A", user=0, cwd="/tmp", env={"A": "$b"}) == (0, "root /tmp $b\n", "")
        assert (await says("true", cwd="/nowhere"))[0] == 126
        try:
            await says("sleep 600", timeout_sec=1)
        except RuntimeError as error:
            assert "timed out" in str(error)
        else:
            raise AssertionError("the command had no time-out")

        local = self.logs_dir / "it's here"
        local.write_bytes(b"\xff\0")
        await environment.upload_file(local, "/new/it's there")
        await environment.download_file("/new/it's there", self.logs_dir / "new/back")
        assert (self.logs_dir / "new/back").read_bytes() == b"\xff\0"
        paths = ("/new", "/new/it's there", "/nowhere")
        kinds = [(await environment.is_dir(path), await environment.is_file(path)) for path in paths]
        assert kinds == [(True, False), (False, True), (False, False)]

        info = await environment.sandbox.info()
        assert (info.network.allow, info.size.cpus, info.size.memory_mib) == (["a.test"], 1, 128) and info.expire_time
        assert (await says("cd /logs/agent; echo done >note; ln -s note near; ln -s /etc/passwd far"))[0] == 0


if __name__ == "__main__":
    from harbor.cli.main import app

    try:
        app()
    finally:
        if loopback.DIALLED:
            sys.exit(f"Harbor tried to dial {loopback.DIALLED}")
