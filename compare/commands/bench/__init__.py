"""`kerntwin bench`: verified timings beside the peers."""
