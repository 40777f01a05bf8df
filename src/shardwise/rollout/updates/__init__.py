"""Versions of the weights as files, which a trainer's `Publisher` writes and a server's `Mirror` reads.

A version is one file for each rank and a manifest. It is whole, or has only the changes since the version before.
"""
