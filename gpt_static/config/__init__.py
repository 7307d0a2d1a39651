"""Frozen, validated configuration."""
