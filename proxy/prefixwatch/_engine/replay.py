"""Running a recorded exchange through the engine, as the relay would have."""

from prefixwatch._engine.engine import Engine
from prefixwatch._engine.intake import Request
from prefixwatch._model.turn import Turn
from prefixwatch._sinks.recording import Recorded


async def replay(engine: Engine, request: Request, recorded: Recorded) -> Turn:
    exchange = engine.begin(request)
    await exchange.admit(request)
    if recorded.status is None:
        exchange.abandon()
    else:
        exchange.reply_began(recorded.status, {"content-type": recorded.content_type}, recorded.began).feed(
            recorded.reply
        )
        await exchange.finish()
    await engine.idle()
    return exchange.progress.turn()
