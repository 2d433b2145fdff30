"""Listed prices agree with genai-prices' own calculation."""

from datetime import UTC, datetime

import genai_prices
import pytest

from prefixwatch._cache.prices import Prices, listed_model, listed_prices
from prefixwatch._model.reply import Usage

NOW = 1_790_000_000


@pytest.mark.parametrize("tokens", [2_000, 200_000, 200_001, 900_000])
@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "gemini-2.5-pro", "gpt-4o"])
def test_a_turn_costs_what_the_library_says_on_both_sides_of_a_tier(model, tokens):
    usage = genai_prices.Usage(input_tokens=tokens, cache_read_tokens=1_000, output_tokens=500)
    expected = genai_prices.calc_price(usage, model, genai_request_timestamp=datetime.fromtimestamp(NOW, UTC))
    prices = listed_prices(listed_model(model, ""), NOW, tokens, long_lived=False)
    assert prices.cost(Usage(input=tokens, cache_read=1_000, output=500)) == pytest.approx(float(expected.total_price))


def test_a_price_that_is_not_listed_is_unknown_and_not_zero():
    assert listed_prices(listed_model("gpt-4o", ""), NOW, 1, long_lived=True).cache_write is None
    assert listed_prices(listed_model("no-such-model", ""), NOW, 1, long_lived=False) == Prices()
