"""Breaks each rule of the protocol on purpose, and requires that a test notices. The tables are the TOML files here."""
