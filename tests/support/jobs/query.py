#!/usr/bin/python3
"""query.py SQL: runs it with asyncpg, which does not use libpq and ignores PGAPPNAME."""
import asyncio
import os
import sys

import asyncpg


async def main() -> None:
    name = f"my program {os.environ.get('PGLOCK_TAG', '')}"
    connection = await asyncpg.connect(server_settings={"application_name": name})
    await connection.execute(sys.argv[1])


asyncio.run(main())
