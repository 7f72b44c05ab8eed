# Generated from _async/__init__.py by scripts/python-generate.sh. Do not edit.
"""The client. It is written with asyncio, and its blocking twin is generated from that."""
