"""Strata: pipeline-stage inference of GGUF models across several GPUs and machines."""
