"""The main process: tokenizer, embedding, head, sampling and the pipeline of stages."""
