"""Distributed start-up under any launcher, signal handling, hang detection and restarts."""
