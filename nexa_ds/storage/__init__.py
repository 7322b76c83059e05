"""Atomic writes, locks, permissions and scratch folders."""
