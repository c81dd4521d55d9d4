"""Connects the ranks of a process group, and names those that stall or are lost."""
