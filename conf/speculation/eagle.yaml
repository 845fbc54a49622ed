# Drafts tokens with an EAGLE-3 head that was trained for the model. speculation.model names its folder or hub id.
method: eagle
