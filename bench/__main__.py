"""python -m bench [--litellm PROGRAM] [MEASURE...]"""

import argparse
import resource
import warnings
from functools import partial

import aiohttp
import uvloop

from bench import measures
from bench.targets import Lab


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench")
    parser.add_argument("--litellm", metavar="PROGRAM", help="the `litellm` command, in a venv of its own")
    parser.add_argument("measures", nargs="*", help="latency, stalls, events, streams, storage, soak; default: all")
    arguments = parser.parse_args()
    known = {
        one.__name__: one
        for one in (measures.stalls, measures.events, measures.streams, measures.storage, measures.soak)
    }
    known = {"latency": partial(measures.latency, litellm=arguments.litellm), **known}
    if unknown := set(arguments.measures) - known.keys():
        parser.error(f"no such measure: {', '.join(unknown)}")
    warnings.simplefilter("ignore", ResourceWarning)  # aiohttp frowns on large bodies given as bytes
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8192, most), most))
    for name in arguments.measures or known:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        ) as http:
            with Lab() as lab:
                await known[name](http, lab)


uvloop.run(main())
