"""The limits and rules that an operator sets. These are the `[limits]` and `[rules]` tables of the configuration."""

from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

Enforcement = Literal["off", "warn", "refuse"]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: object, info: ValidationInfo) -> object:
        """pydantic would read `window_tokens = true` as a limit of one token."""
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation not in (bool, bool | None):
            raise ValueError(f"cannot be {str(value).lower()}")
        return value


class Weights(Table):
    input: NonNegativeFloat = 1.0
    cached: NonNegativeFloat = 0.1
    output: NonNegativeFloat = 1.0


class Limits(Table):
    item_warn_tokens: PositiveInt = 10_000
    tool_result_max_tokens: PositiveInt = 32_000
    item_max_tokens: PositiveInt | None = None
    item_action: Literal["off", "warn", "refuse", "truncate"] = "refuse"
    window_tokens: PositiveInt | None = None
    window_action: Enforcement = "refuse"
    window_margin: Annotated[float, Field(ge=0, le=1)] = 0.05
    budget_tokens: PositiveInt | None = None
    budget_action: Enforcement = "refuse"
    budget_weights: Weights = Weights()
    unchecked_budget_action: Literal["warn", "refuse"] = "warn"
    unreadable_action: Enforcement = "warn"

    @property
    def result_cap(self) -> tuple[int, str]:
        """The cap on a tool result, and the setting that it comes from."""
        if self.item_max_tokens and self.item_max_tokens < self.tool_result_max_tokens:
            return self.item_max_tokens, "item_max_tokens"
        return self.tool_result_max_tokens, "tool_result_max_tokens"


class Rules(Table):
    shadow: bool = False
    lost_tokens_floor: NonNegativeInt = 1024
    rewrite_action: Enforcement = "warn"
    churn_action: Enforcement = "warn"
    cap_action: Enforcement = "refuse"
    review_action: Enforcement = "warn"
    review_tokens: PositiveInt = 1000
    reviewed: frozenset[str] = frozenset()
    unregistered_action: Enforcement = "warn"
    fragments: dict[str, PositiveInt] = Field(default_factory=dict)
