from pipeline.prompts.builder import HISTORY, FollowUpBuilder

__all__ = ["HISTORY", "FollowUpBuilder"]
