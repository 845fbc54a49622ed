"""Images, audio and video in prompts: the columns that hold them, and the placeholder tokens that stand for them."""
