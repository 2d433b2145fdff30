"""Everything that depends on a private or undocumented name in aiohttp. No other package may use one.

Such names can change in any release, so pyproject.toml allows only the versions in `TESTED_VERSIONS`. To add a version,
install it, list it in both places, and run the tests.
"""

TESTED_VERSIONS = ("3.14.0", "3.14.1", "3.14.2", "3.14.3", "3.14.4", "3.14.5")
