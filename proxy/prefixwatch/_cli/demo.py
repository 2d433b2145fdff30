import sys

import aiohttp
from rich.console import Console
from rich.text import Text

from prefixwatch._cli.process import interrupted, run_to_end
from prefixwatch._cli.report import Report, console
from prefixwatch._config import ANY_PORT, Config
from prefixwatch._core.totals import figures, totals_of
from prefixwatch._core.turn import Turn
from prefixwatch._demo.agent import AGENT, RELEASES, Conversation, Release
from prefixwatch._demo.provider import simulated_provider
from prefixwatch._engine.patience import background_done
from prefixwatch._server.proxy import running
from prefixwatch._wording import VERDICT_STYLES, dollars, percent

_CONVERSATIONS = 2


def demo() -> int:
    async def main() -> int:
        out, report = console(), Report()
        out.print(f"A scripted agent, {AGENT}, talks through the real proxy to a simulated provider.")
        out.print("The provider's cache is simulated too, and priced as claude-sonnet-4-6.")
        turns: list[Turn] = []
        async with (
            simulated_provider() as provider,
            running(Config(upstream=provider, listen=ANY_PORT, admin=ANY_PORT)) as proxy,
            aiohttp.ClientSession() as http,
        ):
            proxy.watch.observers += [report.add, turns.append]
            for release in RELEASES:
                turns.clear()
                for _ in range(_CONVERSATIONS):
                    await Conversation(http, proxy.url, release).hold()
                await background_done()
                _print_release(out, release, turns)
            report.print_problems(out)
            if sys.stdout.isatty():
                out.print(Text.assemble("\nSee it at ", (proxy.admin_url, "bold underline"), "  (Ctrl-C to stop)"))
                await interrupted()
        return 0

    return run_to_end(main())


def _print_release(out: Console, release: Release, turns: list[Turn]) -> None:
    shown = figures(totals_of(turns))
    facts = f" read {percent(shown['cache_read_ratio'])} from the cache, {dollars(shown['cost_per_turn_usd'])} a turn"
    out.print(Text.assemble((f"\nRelease {release.name} {release.story}:", "bold"), facts))
    first = [turn for turn in turns if turn.conversation == turns[0].conversation]
    words = [
        Text("refused", "bold red") if turn.refusal else Text(turn.verdict, VERDICT_STYLES[turn.verdict])
        for turn in first
    ]
    out.print(Text("  ") + Text(" ").join(words))
