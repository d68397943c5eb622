"""General helpers: threads, progress, memory, validation, statistics and linear algebra."""
