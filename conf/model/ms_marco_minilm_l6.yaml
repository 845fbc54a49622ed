path: cross-encoder/ms-marco-MiniLM-L6-v2
