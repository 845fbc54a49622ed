path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
