"""All of a session's I/O: transactions, hot copies, payloads, and the memory that they take."""
