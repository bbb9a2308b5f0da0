"""The stage link: what crosses between the main process and a worker."""
