"""Vocabularies and batches."""
