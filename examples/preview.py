"""Serve a page from a sandbox that has no network, at a signed URL that expires."""

import time
from urllib.request import ProxyHandler, build_opener

from sandtree import Client

with Client() as client, client.create("base") as box:
    box.files.write("site/index.html", "Hello from a microVM")
    server = box.start("python3 -m http.server 8000 --bind 127.0.0.1 --directory site", timeout=120)
    while not any(listening.port == 8000 for listening in box.ports()):
        if server.info().result:
            raise SystemExit(f"The server ended: {server.collect().stderr}")
        time.sleep(0.2)

    preview = box.preview(8000, lifetime=600)
    print(f"For ten minutes, anybody can open {preview.url}")
    # The daemon is on this machine, so no proxy is wanted.
    with build_opener(ProxyHandler({})).open(preview.path_url, timeout=60) as page:
        print("It says:", page.read().decode())
