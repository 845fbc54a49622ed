path: openai/whisper-base
