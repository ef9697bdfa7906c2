"""Targets, and the catalogue of instructions that they have."""
