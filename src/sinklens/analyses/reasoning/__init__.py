"""Filler against reasoning: does the written reasoning do the work, or would any tokens do?"""
