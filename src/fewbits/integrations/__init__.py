"""Hooks into other projects, none of which is imported here."""
