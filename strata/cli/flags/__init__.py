"""The flags of each command and of each group of options. Nothing slow to import belongs here."""
