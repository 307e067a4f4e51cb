"""The first half of an update, which turns prompts into a judged batch. `collector.py` is the place to begin.

Each group has a home rank, which is its number modulo the world size. That rank judges and stores the whole group,
whichever ranks sampled it or will train on it.
"""
