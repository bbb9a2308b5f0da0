"""GGUF files, geometry, weight layouts, and architectures as plans."""
