"""Strangers train one DiPaCo language model together. The interface is the `dipaco-peer` command."""
