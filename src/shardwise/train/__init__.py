"""The recipe behind `shardwise train`: fine-tuning a Hugging Face causal language model."""
