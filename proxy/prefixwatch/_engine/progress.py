"""What the stages have found out about a turn so far, and the one place where a `Turn` is put together from that."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._engine.assess import Assessment
from prefixwatch._engine.catalog import TurnConfig
from prefixwatch._engine.settle import Explanation, Settlement
from prefixwatch._lineage.streaks import hit_streak
from prefixwatch._model.client import Client
from prefixwatch._model.turn import Finding, Note, Tokens, Turn, conversation_of, refusal_among
from prefixwatch._policy.limits import Ruling
from prefixwatch._policy.policy import LIMIT_NAMES


class Progress(Struct, frozen=True):
    time: float
    client: Client
    upstream: str
    dialect: str
    own_conversation: str  # the id of the conversation that the turn starts, if it starts one
    suffix: str  # the part of its id that is the same in whichever conversation it lands
    address: str
    id_sent: str = ""  # the id in the reply's headers, if they went out before the verdict
    notes: Sequence[Note] = ()
    config: TurnConfig | None = None
    model: str = ""
    on_intake: Sequence[Finding] = ()
    family: str = ""
    assessment: Assessment | None = None
    ruling: Ruling | None = None
    on_budget: Sequence[Finding] = ()
    explanation: Explanation = Explanation()
    status: int | None = None
    settlement: Settlement = Settlement()

    @property
    def id(self) -> str:
        return self.id_sent or self.address

    @property
    def findings(self) -> list[Finding]:
        on_limits = self.ruling.findings if self.ruling else ()
        return [*self.on_intake, *on_limits, *self.on_budget, *self.explanation.reviews]

    @property
    def refusal(self) -> Finding | None:
        return refusal_among(self.findings)

    def turn(self) -> Turn:
        client, config, settled, usage = self.client, self.config, self.settlement, self.settlement.usage
        turn = Turn(
            id=self.id,
            stored_as=self.address if self.id_sent not in ("", self.address) else "",
            time=self.time,
            agent=client.agent,
            release=client.release,
            upstream=self.upstream,
            dialect=self.dialect,
            model=self.model or None,
            family=self.family,
            sub_agent=client.sub_agent,
            status=self.status,
            tokens=Tokens(None, usage.input, usage.cache_read, usage.cache_write, settled.lost_tokens, usage.output),
            cost_usd=settled.cost_usd,
            findings=self.findings,
            notes=list(self.notes),
            lost_tokens_floor=config.policy.rules.lost_tokens_floor if config else 0,
        )
        return self._judged(turn, self.assessment) if self.assessment else turn

    def _judged(self, turn: Turn, judged: Assessment) -> Turn:
        parent, forecast, explained, settled = judged.parent, judged.forecast, self.explanation, self.settlement
        shared, predicted = (None, None) if forecast.reusable is None else (forecast.shared, forecast.read)
        compaction = judged.compaction
        return replace(
            turn,
            cache_profile=forecast.profile.name,
            verdict=judged.verdict,
            parent=parent.id if parent else None,
            parent_stored_as=parent.stored_as if parent else "",
            changes=settled.changes or explained.changes or judged.changes,
            pattern="repeated" if explained.recurring else judged.streaks.pattern,
            outcome=settled.outcome,
            reason=settled.reason,
            stable_streak=judged.streaks.stable,
            hit_streak=hit_streak(settled.outcome, judged.streaks.hit),
            tokens=replace(turn.tokens, estimated=judged.size.tokens, shared=shared, predicted_read=predicted),
            lost_usd=settled.lost_usd,
            ledger=judged.size.ledger,
            notes=[*judged.notes, *self.notes],
            compaction=replace(compaction, tokens_after=settled.size) if compaction and settled.size else compaction,
            opening=settled.opening or explained.opening,
        )

    def headers(self, *, judged: bool) -> dict[str, str]:
        """For the reply. Without `judged`, any verdict so far is provisional, and is not told."""
        assessment = self.assessment if judged else None
        headers = {
            "x-prefixwatch-turn": self.id,
            "x-prefixwatch-conversation": conversation_of(self.address),
            "x-prefixwatch-verdict": assessment.verdict if assessment else "unknown",
        }
        if assessment and assessment.verdict == "bust":
            headers["x-prefixwatch-changed"] = ",".join(one.section for one in assessment.changes)
            headers["x-prefixwatch-cause"] = assessment.changes[0].cause
            headers["x-prefixwatch-path"] = assessment.changes[0].path
        if limits := [one for one in self.findings if one.rule in LIMIT_NAMES]:
            gravest = min(limits, key=lambda one: (one.action != "refused", one.rule == "large_item"))
            headers["x-prefixwatch-limit"] = LIMIT_NAMES[gravest.rule]
        return headers
