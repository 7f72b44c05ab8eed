"""Try something risky, and take it back: the files, and the processes with their memory."""

from sandtree import Client, CommandFailedError

with Client() as client, client.create("base") as box:
    box.files.write("project/data.txt", "months of work\n")
    box.start(["sleep", "infinity"], service="server")

    try:
        with box.attempt():
            box.command("server").kill()
            box.run("rm -r project && cat project/data.txt").check()
    except CommandFailedError as error:
        print(f"Undone, because {error}")

    print("The file says:", box.files.read_text("project/data.txt").strip())
    print("Running:", *(command.spec.service for command in box.commands(running_only=True)))
