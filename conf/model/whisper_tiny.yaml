path: openai/whisper-tiny
