# Drafts tokens with a small model that has the same tokenizer.
method: draft
model: smollm2_135m
