"""Small agents whose turns all cost the same, so that a budget can be stated as a number of turns."""

from tests.support.agent import Agent, rules_of
from tests.support.wires import CHAT

WITH_AND_WITHOUT_ID = ({"x-prefixwatch-conversation": "job"}, {})
_TURN_TOKENS = 1000  # what the provider charges for each prompt


def budget_for(turns, **limits):
    """Limits under which exactly this many turns of a `spender` fit."""
    weights = {"cached": 1, "output": 0}
    return {"budget_tokens": turns * _TURN_TOKENS + _TURN_TOKENS // 2, "budget_weights": weights, **limits}


def spender(via, headers=None, wire=CHAT):
    agent = Agent(wire, via, headers=headers, instruction_tokens=_TURN_TOKENS - 300)
    agent.size = lambda: _TURN_TOKENS
    return agent


def is_over_budget(turn):
    return rules_of(turn).get("budget") == "refused"
