"""Fine-tuning of Hugging Face causal language models, with LoRA or in full, from settings alone."""
