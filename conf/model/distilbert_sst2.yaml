path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
