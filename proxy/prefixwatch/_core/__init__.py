"""What a turn means: plain functions over values, with no socket and no clock."""
