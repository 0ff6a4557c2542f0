"""Installs conda-forge packages into a folder, with no conda on the machine. Usage: fetch.py PREFIX SPEC..."""

import asyncio
import os
import sys

import rattler


async def fetch(prefix: str, specs: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


asyncio.run(fetch(sys.argv[1], sys.argv[2:]))
os._exit(0)  # rattler's threads may still hold Python objects, and abort an interpreter that shuts down under them.
