"""The one runner of transfers and studies: from a spec to planned, scheduled and trained runs."""
