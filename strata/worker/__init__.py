"""A stage (a layer range and its slots) and the daemon that serves it."""
