"""Listed prices agree with genai-prices' own calculation."""

from datetime import UTC, datetime

import genai_prices
import pytest

from prefixwatch._cache.prices import PriceList, Prices, listed_model
from prefixwatch._model.reply import Usage

NOW = 1_790_000_000


@pytest.mark.parametrize("tokens", [2_000, 200_000, 200_001, 900_000])
@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "gemini-2.5-pro", "gpt-4o"])
def test_a_turn_costs_what_the_library_says_on_both_sides_of_a_tier(model, tokens):
    usage = genai_prices.Usage(input_tokens=tokens, cache_read_tokens=1_000, output_tokens=500)
    expected = genai_prices.calc_price(usage, model, genai_request_timestamp=datetime.fromtimestamp(NOW, UTC))
    prices = PriceList(listed_model(model, ""), {}).at(NOW, tokens)
    assert prices.cost(Usage(input=tokens, cache_read=1_000, output=500)) == pytest.approx(float(expected.total_price))


def test_a_price_that_is_not_listed_is_unknown_and_not_zero():
    assert PriceList(listed_model("gpt-4o", ""), {}).at(NOW, 1).with_long_writes(1).cache_write is None
    assert PriceList(listed_model("no-such-model", ""), {}).at(NOW, 1) == Prices()
