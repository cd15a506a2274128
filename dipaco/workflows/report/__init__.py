"""`report`: one self-contained HTML page on what a run has achieved."""
