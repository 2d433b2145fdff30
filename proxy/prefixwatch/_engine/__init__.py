"""One object takes a request, and later its reply, and yields a turn. Every command goes through it."""
