"""Former names, until their users have moved."""

from pipeline.models.families.media import MediaFamily, Transcription

Family = MediaFamily
Speech = Transcription
