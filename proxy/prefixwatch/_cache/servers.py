"""What replies show about the server behind a model: its software, and how it reports its cache."""

from msgspec.structs import replace

from prefixwatch._cache.prices import is_listed_provider
from prefixwatch._cache.profiles import FACTS_OF_THE_CACHE, PROFILES, Profile
from prefixwatch._model.reply import Reply, Server
from prefixwatch._model.trace import CacheState
from prefixwatch._model.turn import ProfileName

_PROFILES: dict[Server, ProfileName] = {"vllm": "vllm", "llama.cpp": "llama.cpp", "ollama": "llama.cpp"}
_MOST_HOSTS = 64


def own_server(reply: Reply, upstream_url: str) -> Server | None:
    """Return the server that a reply shows, unless it was bought from a provider, which may run the same software."""
    if reply.server and not (reply.charge or reply.host or is_listed_provider(upstream_url)):
        return reply.server
    return None


def with_cache_of(server: Server, profile: Profile) -> Profile:
    """Return the profile with the server's cache in the place of its own.

    The facts by which a prompt is read stay. They go into its digests, so a change would look like a bust of each
    conversation under way, and replicas that had seen different replies could not follow each other.
    """
    servers = PROFILES[_PROFILES[server]]
    return replace(profile, **{fact: getattr(servers, fact) for fact in FACTS_OF_THE_CACHE})


class CachedCounts:
    """Learns which of a model's hosts report cached tokens only when there are some."""

    def __init__(self) -> None:
        self._reports_zero: dict[str, bool] = {}  # for each host that has reported a count at all

    def completed(self, reply: Reply, before: CacheState | None) -> Reply:
        """Return the reply with a cached count of zero, if that is what its host means by leaving the count out.

        `before` has the conversation's earlier turns, which another replica may have served.
        """
        past = before.past if before and before.host == reply.host else ()
        usage, reports_zero = reply.usage, self._reports_zero.get(reply.host)
        if usage.cache_read is not None and len(self._reports_zero) < _MOST_HOSTS:
            self._reports_zero[reply.host] = reports_zero or not usage.cache_read
        has_reported = reports_zero is not None or any(turn.read for turn in past)
        if usage.omits_cache_read and has_reported and not (reports_zero or usage.passes):
            return replace(reply, usage=replace(usage, cache_read=0))
        return reply
