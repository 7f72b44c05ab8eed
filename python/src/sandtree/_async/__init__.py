"""The client. It is written with asyncio, and its blocking twin is generated from that."""
