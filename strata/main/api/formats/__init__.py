"""One module for each wire format: its request body, and the writer of its reply."""
