"""The prompts of embedding models, rerankers and classifiers: a text or a pair of texts, in place of a conversation."""
