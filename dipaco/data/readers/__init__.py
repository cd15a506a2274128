"""Turns files and hub datasets into rows of text. Other packages use them through `dipaco.data.sources`."""
