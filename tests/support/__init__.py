"""Model builders, servers and mocks that the tests share."""
