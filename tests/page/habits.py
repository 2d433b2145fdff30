"""Ways for the scripted agent to lose its cache, so that the page has something to show."""

from tests.support.site import HANDBOOK


async def tick(agent, count):
    """Turns with a clock in their instructions."""
    for _ in range(count):
        agent.instructions = f"The time is 09:{len(agent.history) // 2:02}. {HANDBOOK}"
        await agent.step()
