"""Traffic that was sent some time ago. It goes straight to a running proxy's engine, on a clock that the test sets."""

import json
import time

from prefixwatch._demo.provider import PromptCache
from tests.support.delivery import Engine
from tests.support.site import Site


class Backdated(Engine):
    agent = Site.agent

    def __init__(self, site, seconds_ago):
        self.engine, self.now, self._cache = site.proxy.engine, time.time() - seconds_ago, PromptCache()

    def forget(self):
        self._cache = PromptCache()

    async def deliver(self, sent):
        usage = self._cache.process(json.loads(sent.body)) | {"output_tokens": 10}
        reply = json.dumps(json.loads(sent.reply) | {"usage": usage}).encode()
        return await super().deliver(sent._replace(reply=reply))
