"""What the commands that end do: make, change, fetch, check and use a run."""
