"""`sennit report`: one HTML page of several runs, which needs no other file and no network."""
