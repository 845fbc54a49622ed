"""What turns a text's pooled hidden state into an embedding, a relevance or the logits of labels."""
