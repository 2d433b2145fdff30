"""Write the dashboard's JSON: python -m deploy.grafana.generate [FILE]"""

import json
import sys
from itertools import count
from pathlib import Path

from grafana_foundation_sdk.builders.dashboard import AnnotationQuery, Dashboard, DatasourceVariable, QueryVariable, Row
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, VariableOption, VariableRefresh, VariableSort

from deploy.grafana import layout, queries
from deploy.grafana.panels import DATA_SOURCE

_COMMITTED = Path(__file__).parent / "dashboards" / "prefixwatch.json"
_GRID_WIDTH = 24


def _choice(label: str, within: str = "") -> QueryVariable:
    return (
        QueryVariable(label)
        .label(label.capitalize())
        .datasource(DATA_SOURCE)
        .query(f"label_values(prefixwatch_turns_total{within}, {label})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".+")  # takes in a release deployed since the list was loaded
        .current(VariableOption(selected=True, text="All", value="$__all"))
    )


def _marker(name: str, colour: str, expr: str) -> AnnotationQuery:
    return AnnotationQuery().name(name).datasource(DATA_SOURCE).enable(True).icon_color(colour).expr(expr)


def dashboard() -> Dashboard:
    board = (
        Dashboard("prefixwatch")
        .uid("prefixwatch")
        .description("Which release lost the prompt cache, where, and what it costs.")
        .tags(["prefixwatch"])
        .time("now-3h", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(_choice("agent"))
        .with_variable(_choice("release", '{agent=~"$agent"}'))
        .with_variable(_choice("model", '{agent=~"$agent", release=~"$release"}'))
        .annotation(
            _marker("Deploys", "blue", queries.first_seen())
            .use_value_for_time(True)
            .title_format("Deploy")
            .text_format("{{agent}} {{release}}")
        )
        .annotation(
            _marker("Prompt changes", "orange", queries.prompt_changes())
            .title_format("{{agent}} {{release}} changed its prompt: {{section}} {{cause}}")
            .text_format("Live conversations rebuild once. In this time range that cost {{cost}}.")
        )
    )
    ids = count(1)
    for title, lines in layout.rows().items():
        board.with_row(Row(title).id(next(ids)))
        for line in lines:
            for panel in line:
                board.with_panel(panel.id(next(ids)).span(_GRID_WIDTH // len(line)))
    return board


if __name__ == "__main__":
    file = Path(sys.argv[1]) if sys.argv[1:] else _COMMITTED
    file.write_text(json.dumps(dashboard().build(), cls=JSONEncoder, indent=2) + "\n")
