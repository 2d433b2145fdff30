"""The dashboard as a file. test_end_to_end.py runs its queries."""

import sys
from collections import Counter
from itertools import product

from tests.monitoring import shipped


def test_the_committed_json_is_up_to_date(tmp_path):
    fresh = tmp_path / "dashboard.json"
    shipped.run(sys.executable, "-m", "deploy.grafana.generate", fresh, cwd=shipped.ROOT)

    assert fresh.read_text() == shipped.DASHBOARD.read_text(), "run `make dashboard`"


def test_each_panel_has_a_description_a_unit_and_the_chosen_data_source():
    for panel in shipped.panels():
        fields = panel["fieldConfig"]
        column_units = [one for column in fields["overrides"] for one in column["properties"] if one["id"] == "unit"]
        assert panel["description"], panel["title"]
        assert "unit" in fields["defaults"] or len(column_units) == len(panel["targets"]), panel["title"]
        assert {one["datasource"]["uid"] for one in (panel, *panel["targets"])} == {"${datasource}"}


def test_the_panels_fill_the_grid_without_overlapping():
    covered = Counter(
        cell
        for place in (panel["gridPos"] for panel in shipped.dashboard()["panels"])
        for cell in product(range(place["x"], place["x"] + place["w"]), range(place["y"], place["y"] + place["h"]))
    )
    height = 1 + max(y for _, y in covered)

    assert covered == Counter(product(range(24), range(height)))
