"""Trained heads that draft a model's next tokens from its hidden states."""
