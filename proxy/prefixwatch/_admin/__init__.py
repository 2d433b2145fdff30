"""The port that operators connect to: the API and the page."""
