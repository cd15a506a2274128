"""The round protocol. No sockets, clock, disk or torch: events go in and actions come out."""
